// Messages that are not yet delivered: pending timers, and half messages.

import { get, post } from "./api.js";
import { dialog } from "./dialogs.js";
import { h } from "./dom.js";
import { column, messageTable, placeOf } from "./message_list.js";
import { NONE, count, t } from "./text.js";
import { ago, button, card, facts, faint, filter, groupLink, heading, pager, time } from "./ui.js";

function confirm(view, message, { title, text, danger, address, body, done }) {
  const which = facts([[t("Id"), h("span.mono", message.id)], [t("Topic"), message.topic], [t("Keys"), message.keys.join(" ") || null]]);
  dialog({
    title,
    action: title,
    danger,
    content: [h("p", text), which],
    async submit() {
      await post(address, { id: message.id, ...body });
      return done;
    },
    after: view.refresh,
  });
}

function listing(title, columns, page, view, whenEmpty) {
  const rows = messageTable(columns, page, whenEmpty);
  return [heading(title), card(null, [rows, pager(view, page)], filter(view, "topic", t("A topic's exact name")))];
}

export const timers = {
  title: () => t("Timers"),

  load: ({ params, cursor }) => get("timers", { topic: params.topic, cursor }),

  render(page, view) {
    const cancel = (it) =>
      confirm(view, it, {
        title: t("Cancel the delivery"),
        text: it.group ? t("This is a retry. The group {group} will never get the message again.", it) : t("The message will never be delivered."),
        danger: true,
        address: `timers/${placeOf(it)}/cancel`,
        done: t("Cancelled {id}.", it),
      });
    const columns = [
      column.id(),
      [t("Due"), (it) => [time(it.due_at), " ", faint(ago(it.due_at))]],
      column.topic(),
      [t("Retry for"), (it) => (it.group ? groupLink(it.group) : faint(NONE)), "clip"],
      column.tag(),
      column.keys(),
      column.body(),
      view.session.admin && [t("Action"), (it) => button(t("Cancel"), () => cancel(it), { class: "small danger" }), "buttons"],
    ];
    return listing(t("Timers"), columns, page, view, t("No delayed message or retry is pending."));
  },
};

export const halves = {
  title: () => t("Half messages"),

  load: ({ params, cursor }) => get("halves", { topic: params.topic, cursor }),

  render(page, view) {
    const resolve = (it, commit) => {
      const title = commit ? t("Commit") : t("Roll back");
      const effect = commit ? t("Consumers will get the message.") : t("The message will never be delivered.");
      const open = () =>
        confirm(view, it, {
          title,
          text: `${effect} ${t("The first outcome stands, so check what became of the producer's own transaction.")}`,
          danger: !commit,
          address: `halves/${placeOf(it)}/resolve`,
          body: { commit },
          done: commit ? t("Committed {id}.", it) : t("Rolled back {id}.", it),
        });
      return button(title, open, { class: commit ? "small" : "small danger" });
    };
    const columns = [
      column.id(),
      [t("Stored"), (it) => ago(it.stored_at)],
      column.topic(),
      [t("Producer group"), (it) => it.group, "clip"],
      [t("Checks"), (it) => count(it.checks), "number"],
      column.keys(),
      column.body(),
      view.session.admin && [t("Action"), (it) => [resolve(it, true), resolve(it, false)], "buttons"],
    ];
    return listing(t("Half messages"), columns, page, view, t("No transaction awaits an outcome."));
  },
};
