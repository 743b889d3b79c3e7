package main

import (
	"bufio"
	"bytes"
	"encoding/binary"
	"log"
	"net"

	"golang.org/x/net/http2"
	"golang.org/x/net/http2/hpack"
	"google.golang.org/protobuf/encoding/protowire"
)

const wideWindow = 1 << 30

// A link is one end of an HTTP/2 connection. It writes only when it has nothing left to read.
type link struct {
	framer   *http2.Framer
	in       *bufio.Reader
	out      *bufio.Writer
	encoder  *hpack.Encoder
	decoder  *hpack.Decoder
	block    bytes.Buffer
	path     string // These two are from the last headers.
	status   string
	window   int // What the other end will still take. One frame always fits a stream's own window.
	blocked  []pending
	scratch  []byte
	consumed int
}

type pending struct {
	stream uint32
	data   []byte
	end    bool
}

func newLink(socket net.Conn) *link {
	l := &link{in: bufio.NewReaderSize(socket, 1<<18), out: bufio.NewWriterSize(socket, 1<<18), window: 65535}
	l.framer = http2.NewFramer(l.out, l.in)
	l.framer.SetReuseFrames()
	l.decoder = hpack.NewDecoder(4096, func(header hpack.HeaderField) {
		switch header.Name {
		case ":path":
			l.path = header.Value
		case "grpc-status":
			l.status = header.Value
		}
	})
	l.encoder = hpack.NewEncoder(&l.block)
	return l
}

func (l *link) greet() {
	must(l.framer.WriteSettings(http2.Setting{ID: http2.SettingInitialWindowSize, Val: wideWindow}))
	must(l.framer.WriteWindowUpdate(0, wideWindow))
}

func (l *link) headers(stream uint32, end bool, pairs ...string) {
	l.block.Reset()
	for at := 0; at < len(pairs); at += 2 {
		must(l.encoder.WriteField(hpack.HeaderField{Name: pairs[at], Value: pairs[at+1]}))
	}
	must(l.framer.WriteHeaders(http2.HeadersFrameParam{
		StreamID: stream, BlockFragment: l.block.Bytes(), EndHeaders: true, EndStream: end,
	}))
}

func (l *link) message(stream uint32, message []byte, end bool) {
	l.scratch = binary.BigEndian.AppendUint32(append(l.scratch[:0], 0), uint32(len(message)))
	l.scratch = append(l.scratch, message...)
	if len(l.blocked) > 0 || len(l.scratch) > l.window {
		l.blocked = append(l.blocked, pending{stream, bytes.Clone(l.scratch), end})
		return
	}
	l.window -= len(l.scratch)
	must(l.framer.WriteData(stream, end, l.scratch))
}

func (l *link) release() {
	for len(l.blocked) > 0 && len(l.blocked[0].data) <= l.window {
		next := l.blocked[0]
		l.blocked = l.blocked[1:]
		l.window -= len(next.data)
		must(l.framer.WriteData(next.stream, next.end, next.data))
	}
}

// next returns a frame, once the connection's own business in it is seen to.
func (l *link) next() (http2.Frame, error) {
	if head, _ := l.in.Peek(min(3, l.in.Buffered())); len(head) < 3 ||
		l.in.Buffered() < 9+(int(head[0])<<16|int(head[1])<<8|int(head[2])) {
		if err := l.out.Flush(); err != nil {
			return nil, err
		}
	}
	frame, err := l.framer.ReadFrame()
	switch f := frame.(type) {
	case *http2.HeadersFrame:
		if !f.HeadersEnded() {
			log.Fatal("headers are longer than a frame")
		}
		l.path, l.status = "", ""
		_, err = l.decoder.Write(f.HeaderBlockFragment())
		must(l.decoder.Close())
	case *http2.SettingsFrame:
		if !f.IsAck() {
			must(l.framer.WriteSettingsAck())
		}
	case *http2.PingFrame:
		if !f.IsAck() {
			must(l.framer.WritePing(true, f.Data))
		}
	case *http2.WindowUpdateFrame:
		if f.StreamID == 0 {
			l.window += int(f.Increment)
			l.release()
		}
	case *http2.DataFrame:
		if l.consumed += int(f.Length); l.consumed > wideWindow/2 {
			must(l.framer.WriteWindowUpdate(0, uint32(l.consumed)))
			l.consumed = 0
		}
	}
	return frame, err
}

// messages splits what a stream has brought. An unfinished one is left out.
func messages(data []byte) (found [][]byte) {
	for len(data) >= 5 && len(data) >= 5+int(binary.BigEndian.Uint32(data[1:])) {
		end := 5 + binary.BigEndian.Uint32(data[1:])
		found, data = append(found, data[5:end]), data[end:]
	}
	return found
}

// The protobuf fields go by the numbers in src/liftmq/proxy/codec/wire.proto.

func nested(number protowire.Number, parts ...[]byte) []byte {
	size := 0
	for _, part := range parts {
		size += len(part)
	}
	whole := protowire.AppendTag(make([]byte, 0, size+5), number, protowire.BytesType)
	whole = protowire.AppendVarint(whole, uint64(size))
	for _, part := range parts {
		whole = append(whole, part...)
	}
	return whole
}

func text(number protowire.Number, value string) []byte {
	return nested(number, []byte(value))
}

func integer(number protowire.Number, value int64) []byte {
	return protowire.AppendVarint(protowire.AppendTag(nil, number, protowire.VarintType), uint64(value))
}

// field follows a path of numbers. It gives the content of a nested field, and the bytes of an integer.
func field(message []byte, path ...protowire.Number) []byte {
	for len(message) > 0 {
		number, kind, tagSize := protowire.ConsumeTag(message)
		_, _, size := protowire.ConsumeField(message)
		if size < 0 {
			log.Fatal("a reply is not protobuf")
		}
		if value := message[tagSize:size]; number == path[0] {
			if kind == protowire.BytesType {
				value, _ = protowire.ConsumeBytes(value)
			}
			if len(path) == 1 {
				return value
			}
			return field(value, path[1:]...)
		}
		message = message[size:]
	}
	return nil
}

func must(err error) {
	if err != nil {
		log.Fatal(err)
	}
}
