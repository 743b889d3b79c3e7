import io.grpc.BindableService;
import java.lang.reflect.Field;
import java.lang.reflect.Method;
import java.net.InetSocketAddress;
import java.net.SocketAddress;
import java.util.List;
import org.apache.rocketmq.common.utils.StartAndShutdown;
import org.apache.rocketmq.proxy.ProxyStartup;
import org.apache.rocketmq.proxy.config.ConfigurationManager;
import org.apache.rocketmq.proxy.grpc.GrpcServerBuilder;
import org.apache.rocketmq.proxy.processor.MessagingProcessor;
import org.apache.rocketmq.proxy.service.cert.TlsCertificateManager;

/** Starts Apache's proxy, which has no setting for where it listens, with only its gRPC port, on loopback. */
public class LoopbackProxy extends ProxyStartup {
    @SuppressWarnings("unchecked")
    public static void main(String[] arguments) {
        try {
            initConfiguration(parseCommandLineArgument(arguments));
            MessagingProcessor processor = createMessagingProcessor();
            Method service = ProxyStartup.class.getDeclaredMethod("createServiceProcessor", MessagingProcessor.class);
            service.setAccessible(true);
            int port = ConfigurationManager.getProxyConfig().getGrpcServerPort();
            var builder = GrpcServerBuilder.newBuilder(createServerExecutor(), port, new TlsCertificateManager());
            builder.addService((BindableService) service.invoke(null, processor)).configInterceptor();
            Object netty = read(GrpcServerBuilder.class, builder, "serverBuilder");
            var addresses = (List<SocketAddress>) read(netty.getClass(), netty, "listenAddresses");
            addresses.replaceAll(any -> new InetSocketAddress("127.0.0.1", port));
            ((StartAndShutdown) read(ProxyStartup.class, null, "PROXY_START_AND_SHUTDOWN")).start();
            builder.build().start();
            System.out.println("proxy boot success");
        } catch (Exception failure) {
            failure.printStackTrace();
            System.exit(1);
        }
    }

    private static Object read(Class<?> type, Object owner, String name) throws Exception {
        Field field = type.getDeclaredField(name);
        field.setAccessible(true);
        return field.get(owner);
    }
}
