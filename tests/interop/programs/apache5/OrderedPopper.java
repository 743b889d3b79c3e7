import java.util.concurrent.CompletableFuture;
import org.apache.rocketmq.client.consumer.*;
import org.apache.rocketmq.client.impl.factory.MQClientInstance;
import org.apache.rocketmq.client.producer.DefaultMQProducer;
import org.apache.rocketmq.remoting.protocol.header.PopMessageRequestHeader;

/** Pops in order through the client's own calls, since its orderly pop service never calls a listener. */
public class OrderedPopper extends Inbox {
    private final DefaultMQProducer owner;
    private final Options options;

    OrderedPopper(Options options) throws Exception {
        this.options = options;
        owner = new DefaultMQProducer(options.group, Clients.signer(options));
        Clients.configure(owner, options);
        owner.start();
    }

    /** Waits for messages, and keeps them unacknowledged. */
    public void pop(long invisible, String attemptId) throws Exception {
        MQClientInstance client = owner.getDefaultMQProducerImpl().getMqClientFactory();
        String broker = owner.fetchPublishMessageQueues(options.topic).get(0).getBrokerName();
        client.updateTopicRouteInfoFromNameServer(options.topic);
        var ask = new PopMessageRequestHeader();
        ask.setConsumerGroup(options.group);
        ask.setTopic(options.topic);
        ask.setQueueId(-1);
        ask.setMaxMsgNums(32);
        ask.setInvisibleTime(invisible);
        ask.setPollTime(15_000);
        ask.setBornTime(System.currentTimeMillis());
        ask.setOrder(true);
        ask.setAttemptId(attemptId);
        var answer = new CompletableFuture<PopResult>();
        client.getMQClientAPIImpl().popMessageAsync(
            broker, client.findBrokerAddressInPublish(broker), ask, 25_000, new PopCallback() {
                public void onSuccess(PopResult result) {
                    answer.complete(result);
                }

                public void onException(Throwable failure) {
                    answer.completeExceptionally(failure);
                }
            });
        if (answer.get().getPopStatus() == PopStatus.FOUND) {
            answer.get().getMsgFoundList().forEach(message -> keep(Clients.incoming(message)));
        }
    }

    public void close() {
        owner.shutdown();
    }
}
