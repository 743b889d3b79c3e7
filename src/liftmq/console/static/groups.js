import { call, get, path, post } from "./api.js";
import { check, dialog, field, input, moment, row, select, typeToConfirm, whole } from "./dialogs.js";
import { h, patch } from "./dom.js";
import { NONE, count, duration, instant, rate, t } from "./text.js";
import * as ui from "./ui.js";

const { badge, button, card, faint, groupLink, heading, link, listed, number, pager, table, topicLink } = ui;

const traits = (it) => [it.mismatched && badge(t("Members disagree"), "bad"), it.broadcast && badge(t("broadcasting"))];
const presence = (it) => (it.members ? badge(t("{n} online", { n: count(it.members) }), "good") : badge(t("offline")));
const retrying = (it) => number(it.retrying, "warn", (value) => count(value) + (it.retrying_is_partial ? "+" : ""));
const oldest = (it) => number(it.oldest_age, it.oldest_age >= 60 ? "warn" : "", duration);

// A broadcasting group's members keep their own offsets, so the broker knows none of these.
const backlogColumns = () =>
  [
    [t("Lag"), (it) => number(it.lag, "strong")],
    [t("Ready"), (it) => number(it.ready)],
    [t("In flight"), (it) => number(it.in_flight)],
    [t("Retrying"), retrying],
    [t("Dead"), (it) => number(it.dead, "bad")],
    [t("Oldest"), oldest],
  ].map(([title, cell]) => [title, (it) => (it.broadcast ? faint(NONE) : cell(it)), "number"]);

function createGroup(view) {
  dialog({
    title: t("Create group"),
    action: t("Create"),
    content: [field(t("Name"), input("name", { required: true, maxlength: 120 })), field(t("Retries before a dead letter"), whole("retries", 16, 0)), check("ordered", t("In order, for gRPC and pop consumers"))],
    async submit(values) {
      const name = values.name.trim();
      await post("groups", { name, max_retries: +values.retries, ordered: "ordered" in values });
      view.go(path`groups/${name}`);
      return t("Created {name}.", { name });
    },
  });
}

export const groups = {
  title: () => t("Groups"),

  load: ({ params, cursor }) => get("groups", { containing: params.name, cursor }),

  render(page, view) {
    const more = (it) => it.topic_count > it.topics.length && faint(` +${count(it.topic_count - it.topics.length)}`);
    const columns = [
      [t("Group"), (it) => h("span.named", groupLink(it.name), traits(it)), "clip wide"],
      [t("Members"), presence],
      [t("Topics"), (it) => (it.topics.length ? [listed(it.topics.map(topicLink)), more(it)] : faint(NONE)), "clip quiet"],
      [t("Consumed/s"), (it) => number(it.consume_rate, "", rate), "number"],
      ...backlogColumns(),
    ];
    const create = view.session.admin && button(t("Create group"), () => createGroup(view), { class: "primary" });
    return [
      heading(t("Groups"), { beside: badge(count(page.total)), actions: create }),
      card(null, [table(columns, page.items, (it) => it.name, t("No group was found.")), pager(view, page)], ui.filter(view, "name", t("Filter by name"))),
    ];
  },
};

function previewOf(moves) {
  const change = (it) => (it.old_offset == null ? null : it.new_offset - it.old_offset);
  const sum = (sign) => count(moves.reduce((total, it) => total + Math.max(sign * change(it), 0), 0));
  const effect = (it) => {
    if (!change(it)) return faint(NONE);
    return change(it) > 0 ? h("span.bad", t("skips {n}", { n: count(change(it)) })) : t("repeats {n}", { n: count(-change(it)) });
  };
  const columns = [
    [t("Broker"), (it) => it.broker],
    [t("Queue"), (it) => it.queue, "number"],
    [t("From"), (it) => count(it.old_offset), "number"],
    [t("To"), (it) => count(it.new_offset), "number"],
    [t("Effect"), effect, "number"],
  ];
  return [
    h("p.strong", t("Delivered again: {again}. Skipped: {skipped}.", { again: sum(-1), skipped: sum(1) })),
    table(columns, moves.slice(0, 500), (it) => `${it.broker} ${it.queue}`, NONE),
  ];
}

// The first submit only previews, and a change to the form asks for a new preview.
function resetOffsets(view, { summary, page }) {
  const names = [...new Set([...summary.topics, ...page.items.map((it) => it.topic)])].filter((name) => !name.startsWith("%"));
  const preview = h(".preview");
  let previewed = null;
  const form = dialog({
    title: t("Reset {name}", summary),
    action: t("Preview"),
    content: [
      field(t("Topic"), input("topic", { required: true, list: "topics", value: names[0] })),
      h("datalist", { id: "topics" }, names.map((value) => h("option", { value }))),
      row(
        field(t("Move to"), select("to", [["earliest", t("The earliest message")], ["latest", t("The end, skipping all")], ["time", t("A time")]])),
        field(t("Time"), moment("time", { required: true, disabled: true })),
      ),
      preview,
    ],
    oninput() {
      form.elements.time.disabled = form.elements.to.value !== "time";
      Object.assign(form.elements.go, { textContent: t("Preview"), className: "primary" });
      previewed = null;
      patch(preview, []);
    },
    async submit(values) {
      const asked = { topic: values.topic.trim(), ...(values.time ? { time: instant(values.time) } : { to: values.to }) };
      const isAgreed = previewed === JSON.stringify(asked);
      const moves = await post(path`groups/${summary.name}/reset`, { ...asked, preview: !isAgreed });
      if (isAgreed) return t("Moved {name}.", summary);
      previewed = JSON.stringify(asked);
      patch(preview, previewOf(moves));
      Object.assign(form.elements.go, { textContent: t("Reset"), className: "danger solid" });
    },
    after: view.refresh,
  });
}

function deleteGroup(view, { summary }) {
  dialog({
    title: t("Delete {name}", summary),
    action: t("Delete"),
    danger: true,
    content: [h("p", t("Its offsets, pending retries and dead letters go too. This cannot be undone.")), typeToConfirm(summary.name)],
    async submit() {
      await call("DELETE", path`groups/${summary.name}`);
      view.go("groups");
      return t("Deleted {name}.", summary);
    },
  });
}

export const group = {
  title: ({ name }) => name,

  async load({ name, cursor }) {
    const [detail, page] = await Promise.all([get(path`groups/${name}`), get(path`groups/${name}/queues`, { cursor })]);
    return { ...detail, page };
  },

  render(detail, view) {
    const { summary, page } = detail;
    const actions = [
      link(path`dead/${summary.name}`, t("Dead letters")),
      view.session.admin && [
        button(t("Reset offsets"), () => resetOffsets(view, detail)),
        button(t("Delete"), () => deleteGroup(view, detail), { class: "danger" }),
      ],
    ];
    const members = [
      [t("Client id"), (it) => h("span", { title: it.client_id }, it.client_id), "mono rest"],
      [t("Protocol"), (it) => badge(it.protocol, it.protocol === "gRPC" ? "info" : "")],
      [t("Language"), (it) => it.language, "clip narrow"],
      [t("Address"), (it) => it.address, "mono clip"],
    ];
    const subscriptions = [
      [t("Topic"), ([name]) => topicLink(name), "clip"],
      [t("Filter"), ([, expression]) => h("span", { title: expression }, expression), "mono rest"],
    ];
    const queues = [
      [t("Topic"), (it) => topicLink(it.topic), "clip"],
      [t("Broker"), (it) => faint(it.broker)],
      [t("Queue"), (it) => it.queue, "number"],
      [t("Committed"), (it) => faint(count(it.committed)), "number"],
      [t("Next offset"), (it) => faint(count(it.end)), "number"],
      ...backlogColumns(),
    ];
    const noQueues = summary.broadcast ? t("Broadcasting members keep their own offsets.") : t("The group has not consumed anything yet.");
    return [
      heading(summary.name, { above: ["groups", t("Groups")], beside: [presence(summary), traits(summary)], actions }),
      detail.conflicts.length > 0 &&
        ui.notice([h("b", t("Members that disagree skip messages, or leave queues unread.")), h("ul", detail.conflicts.map((text) => h("li", text)))], "bad"),
      ui.figures(...backlogColumns().map(([title, cell]) => [title, cell(summary)]), [t("Consumed/s"), rate(summary.consume_rate)]),
      h(
        ".grid.wide-left",
        card(t("Members"), table(members, detail.members.slice(0, 500), (it) => `${it.address} ${it.client_id}`, t("No member is online."))),
        card(t("Subscriptions"), table(subscriptions, Object.entries(detail.subscriptions).slice(0, 500), ([name]) => name, t("Known only while a member is online."))),
      ),
      card(t("Queues"), [table(queues, page.items, (it) => `${it.topic} ${it.broker} ${it.queue}`, noQueues), pager(view, page)]),
    ];
  },
};
