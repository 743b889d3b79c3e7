import java.nio.charset.StandardCharsets;
import java.util.List;
import java.util.concurrent.Semaphore;
import org.apache.rocketmq.client.consumer.*;
import org.apache.rocketmq.client.consumer.listener.*;
import org.apache.rocketmq.client.consumer.rebalance.AllocateMessageQueueAveragely;
import org.apache.rocketmq.client.utils.MessageUtil;
import org.apache.rocketmq.common.consumer.ConsumeFromWhere;
import org.apache.rocketmq.common.message.MessageExt;
import org.apache.rocketmq.common.message.MessageQueue;
import org.apache.rocketmq.remoting.RPCHook;
import org.apache.rocketmq.remoting.protocol.RemotingCommand;

public class PushConsumer extends Inbox {
    private final DefaultMQPushConsumer consumer;
    private final Producer replier;
    private final Options options;
    private final Semaphore mayRenew = new Semaphore(0);
    private Thread renewal;

    PushConsumer(Options options) throws Exception {
        this.options = options;
        replier = options.reply ? new Producer(options) : null;
        consumer = configured(options);
        // One thread, so that the inbox has each queue in the order that the broker gave it.
        consumer.setConsumeThreadMin(1);
        consumer.setConsumeThreadMax(1);
        if (options.orderly) {
            consumer.registerMessageListener((MessageListenerOrderly) (messages, context) -> handle(messages.get(0))
                ? ConsumeOrderlyStatus.SUCCESS : ConsumeOrderlyStatus.SUSPEND_CURRENT_QUEUE_A_MOMENT);
        } else {
            consumer.registerMessageListener((MessageListenerConcurrently) (messages, context) ->
                handle(messages.get(0)) ? ConsumeConcurrentlyStatus.CONSUME_SUCCESS
                    : ConsumeConcurrentlyStatus.RECONSUME_LATER);
        }
        consumer.start();
    }

    static DefaultMQPushConsumer configured(Options options) throws Exception {
        var allocation = options.claimEveryQueue ? new ClaimEveryQueue() : new AllocateMessageQueueAveragely();
        var consumer = new DefaultMQPushConsumer(
            options.namespace, options.group, Clients.signer(options), allocation, options.trace, null);
        Clients.configure(consumer, options);
        consumer.setConsumeFromWhere(ConsumeFromWhere.valueOf("CONSUME_FROM_" + options.start));
        consumer.setMaxReconsumeTimes(options.maxRetries);
        consumer.setSuspendCurrentQueueTimeMillis(20);
        consumer.setAwaitTerminationMillisWhenShutdown(5000);
        if (options.broadcast) {
            consumer.setMessageModel(Release.BROADCASTING);
        }
        if (options.sql == null) {
            consumer.subscribe(options.topic, options.tags);
        } else {
            consumer.subscribe(options.topic, MessageSelector.bySql(options.sql));
        }
        return consumer;
    }

    private boolean handle(MessageExt message) {
        if (replier != null) {
            String answer = "re: " + new String(message.getBody(), StandardCharsets.UTF_8);
            try {
                replier.producer.send(MessageUtil.createReplyMessage(message, answer.getBytes(StandardCharsets.UTF_8)));
            } catch (Exception failure) {
                failure.printStackTrace();
                return false;
            }
        }
        return !keep(Clients.incoming(message)).shouldFail();
    }

    /** The ids of the topic's queues that this member now works on. */
    public List<Integer> queues() {
        return queuesOf(consumer, options.topic);
    }

    static List<Integer> queuesOf(DefaultMQPushConsumer consumer, String topic) {
        return consumer.getDefaultMQPushConsumerImpl().getRebalanceImpl().getProcessQueueTable().keySet().stream()
            .filter(queue -> queue.getTopic().equals(consumer.withNamespace(topic)))
            .map(MessageQueue::getQueueId).sorted().toList();
    }

    /** Does now what the client does every 20 seconds. */
    public void rebalance() {
        consumer.getDefaultMQPushConsumerImpl().doRebalance();
    }

    /** Begins the renewal of locks that the client makes after 1 s and then every 20 s, and stalls its thread. */
    public void beginRenewal() {
        var client = consumer.getDefaultMQPushConsumerImpl();
        var listed = new Semaphore(0);
        renewal = new Thread(() -> client.getRebalanceImpl().lockAll());
        client.getmQClientFactory().getMQClientAPIImpl().getRemotingClient().registerRPCHook(new RPCHook() {
            @Override
            public void doBeforeRequest(String address, RemotingCommand request) {
                if (Thread.currentThread() == renewal) {
                    listed.release();
                    mayRenew.acquireUninterruptibly();
                }
            }

            @Override
            public void doAfterResponse(String address, RemotingCommand request, RemotingCommand response) {}
        });
        renewal.start();
        listed.acquireUninterruptibly();
    }

    public void finishRenewal() throws InterruptedException {
        mayRenew.release(100);
        renewal.join();
    }

    public void close() {
        consumer.shutdown();
        if (replier != null) {
            replier.close();
        }
    }

    /** Leaves it to the broker's locks alone to keep members apart. */
    private static class ClaimEveryQueue extends AllocateMessageQueueAveragely {
        @Override
        public List<MessageQueue> allocate(String group, String self, List<MessageQueue> queues, List<String> members) {
            return queues;
        }
    }
}
