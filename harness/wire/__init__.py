"""The client's end of real sockets: Remoting, gRPC, TLS and partitions. Read `link` first."""
