package main

import (
	"fmt"
	"net"

	"golang.org/x/net/http2"
)

// respond prints its port, and answers every call with success, to show how fast the generator can go.
func respond(bodySize int) {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	must(err)
	fmt.Println(listener.Addr().(*net.TCPAddr).Port)
	for {
		socket, err := listener.Accept()
		must(err)
		go answer(newLink(socket), make([]byte, bodySize))
	}
}

func answer(l *link, body []byte) {
	l.in.Discard(len(http2.ClientPreface))
	l.greet()
	l.window = 1 << 62 // The generator's windows are never the limit.
	success := nested(1, integer(1, ok))
	for {
		frame, err := l.next()
		if err != nil {
			return
		}
		if request, isRequest := frame.(*http2.HeadersFrame); isRequest {
			stream := request.StreamID
			l.headers(stream, false, ":status", "200", "content-type", "application/grpc")
			l.message(stream, success, false)
			if l.path == service+"ReceiveMessage" {
				for range batch {
					id := randomID()
					l.message(stream, nested(2, nested(3, text(3, id), text(12, id)), nested(4, body)), false)
				}
			}
			l.headers(stream, true, "grpc-status", "0")
		}
	}
}
