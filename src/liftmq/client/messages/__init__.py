"""What a message is to the SDK: its class, compression, tracing and JSON form. Read message.py first."""
