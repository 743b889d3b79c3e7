// A gRPC load generator that spends little CPU on a call, and a responder that does no work.
//
//	generator send|consume PORT TOPIC CONNECTIONS IN_FLIGHT BODY_SIZE SECONDS GROUP http|https
//	generator respond BODY_SIZE
package main

import (
	"bytes"
	"crypto/tls"
	"encoding/binary"
	"encoding/json"
	"log"
	"math/rand/v2"
	"net"
	"os"
	"slices"
	"strconv"
	"sync"
	"syscall"
	"time"

	"golang.org/x/net/http2"
	"google.golang.org/protobuf/encoding/protowire"
)

const (
	service  = "/apache.rocketmq.v2.MessagingService/"
	ok       = 20000
	notFound = 40401
	batch    = 32
)

var tally = struct {
	sync.Mutex
	successes int
	last      time.Time
	failures  map[string]int
	acked     map[string]bool
}{failures: map[string]int{}, acked: map[string]bool{}}

type call struct {
	reply  []byte
	isOpen bool // It is the telemetry stream, which never ends.
	done   func(replies [][]byte)
}

type client struct {
	*link
	id, topic, group string
	scheme           string
	request          []byte // A send, whose message id is overwritten each time.
	idAt             int
	calls            map[uint32]*call
	stream           uint32
	deadline         time.Time
}

func (c *client) start(method string, request []byte, done func([][]byte)) {
	c.stream += 2
	stream, isOpen := c.stream-1, method == "Telemetry"
	c.calls[stream] = &call{isOpen: isOpen, done: done}
	timeout := "8000m"
	if isOpen {
		timeout = "1H"
	}
	// What the Java SDK sends.
	c.headers(stream, false, ":method", "POST", ":scheme", c.scheme, ":authority", "127.0.0.1",
		":path", service+method, "content-type", "application/grpc", "te", "trailers",
		"x-mq-language", "JAVA", "x-mq-protocol", "v2", "x-mq-client-version", "5.0.8",
		"x-mq-date-time", "20260101T000000Z", "x-mq-request-id", randomID(), "x-mq-client-id", c.id,
		"grpc-timeout", timeout)
	c.message(stream, request, !isOpen)
}

// run serves replies until no call is left.
func (c *client) run() {
	for len(c.calls) > 0 {
		frame, err := c.next()
		must(err)
		stream := frame.Header().StreamID
		each, isOver := c.calls[stream], false
		if each == nil {
			continue
		}
		switch f := frame.(type) {
		case *http2.DataFrame:
			each.reply = append(each.reply, f.Data()...)
			isOver = each.isOpen && len(messages(each.reply)) > 0
		case *http2.HeadersFrame:
			isOver = f.StreamEnded()
			if isOver && c.status != "0" {
				if each.isOpen {
					log.Print("the telemetry stream ended with status ", c.status)
				}
				each.reply = nil
			}
		case *http2.RSTStreamFrame:
			isOver, each.reply = true, nil
		}
		if isOver {
			delete(c.calls, stream)
			each.done(messages(each.reply))
		}
	}
}

// code is the status among the replies, or 0 if the call itself failed.
func code(replies [][]byte) uint64 {
	for _, reply := range replies {
		if value := field(reply, 1, 1); value != nil {
			number, _ := protowire.ConsumeVarint(value)
			return number
		}
	}
	return 0
}

// count notes an outcome. A message that is acknowledged twice counts once.
func count(status uint64, ackedID string) {
	tally.Lock()
	defer tally.Unlock()
	if status != ok {
		tally.failures[strconv.FormatUint(status, 10)]++
	} else if tally.acked[ackedID] {
		tally.failures["20000, for a message already acknowledged"]++
	} else {
		tally.successes++
		tally.last = time.Now()
		if ackedID != "" {
			tally.acked[ackedID] = true
		}
	}
}

func (c *client) send() {
	if time.Now().After(c.deadline) {
		return
	}
	copy(c.request[c.idAt:], randomID())
	c.start("SendMessage", c.request, func(replies [][]byte) {
		count(code(replies), "")
		c.send()
	})
}

// consume receives a batch and acknowledges each message in a call of its own, as the SDKs do.
func (c *client) consume() {
	if time.Now().After(c.deadline) {
		return
	}
	group, topic := nested(1, text(2, c.group)), nested(2, text(2, c.topic))
	queue := nested(2, nested(1, text(2, c.topic)), integer(2, -1), nested(4, text(1, "broker-a")))
	request := slices.Concat(group, queue, nested(3, integer(1, 1), text(2, "*")), integer(4, batch),
		nested(5, integer(1, 600)), nested(7, integer(1, 5)))
	c.start("ReceiveMessage", request, func(replies [][]byte) {
		unacked := 0
		for _, reply := range replies {
			if facts := field(reply, 2, 3); facts != nil {
				unacked++
				id := string(field(facts, 3))
				entry := nested(3, text(1, id), nested(2, field(facts, 12)))
				c.start("AckMessage", slices.Concat(group, topic, entry), func(replies [][]byte) {
					count(code(replies), id)
					if unacked--; unacked == 0 {
						c.consume()
					}
				})
			}
		}
		if unacked == 0 {
			if status := code(replies); status != notFound && status != ok {
				count(status, "")
			}
			c.consume()
		}
	})
}

// connect gives a client that has had its settings, without which Apache's proxy refuses a receive.
func connect(mode, port, topic, group, scheme string, bodySize int) *client {
	socket, err := net.Dial("tcp", "127.0.0.1:"+port)
	must(err)
	if scheme == "https" { // Like the Java and Go SDKs, it does not verify the proxy's own certificate.
		socket = tls.Client(socket, &tls.Config{InsecureSkipVerify: true, NextProtos: []string{"h2"}})
	}
	c := &client{link: newLink(socket), id: randomID(), topic: topic, group: group, scheme: scheme}
	facts := nested(3, text(1, "bench"), text(3, c.id), integer(5, 1), integer(6, 1),
		nested(7, integer(1, time.Now().Unix())), text(8, "localhost"))
	c.request = nested(1, nested(1, text(2, topic)), facts, nested(4, make([]byte, bodySize)))
	c.idAt, c.calls = bytes.Index(c.request, []byte(c.id)), map[uint32]*call{}
	c.out.WriteString(http2.ClientPreface)
	c.greet()
	name := nested(1, text(2, topic))
	side := slices.Concat(integer(1, 1), nested(5, name))
	if mode == "consume" {
		wish := nested(2, name, nested(2, integer(1, 1), text(2, "*")))
		side = slices.Concat(integer(1, 3), nested(6, nested(1, text(2, group)), wish))
	}
	c.start("Telemetry", nested(2, side, nested(4, integer(1, 3))), func(replies [][]byte) {
		if code(replies) != ok {
			log.Fatal("the server gave no settings")
		}
	})
	c.run()
	return c
}

func main() {
	log.SetFlags(0)
	mode := os.Args[1]
	if mode == "respond" {
		respond(int(argument(2)))
	}
	var clients []*client
	for range int(argument(4)) {
		clients = append(clients, connect(mode, os.Args[2], os.Args[3], os.Args[8], os.Args[9], int(argument(6))))
	}
	length := time.Duration(argument(7) * float64(time.Second))
	time.AfterFunc(length+time.Minute, func() { log.Fatal("the server has left calls unanswered") })
	started, cpuBefore := time.Now(), cpuSeconds()
	tally.last = started
	var running sync.WaitGroup
	for _, c := range clients {
		running.Add(1)
		go func() {
			defer running.Done()
			c.deadline = started.Add(length)
			for range int(argument(5)) {
				map[string]func(){"send": c.send, "consume": c.consume}[mode]()
			}
			c.run()
		}()
	}
	running.Wait()
	must(json.NewEncoder(os.Stdout).Encode(map[string]any{
		"messages": tally.successes, "seconds": tally.last.Sub(started).Seconds(),
		"cpu_seconds": cpuSeconds() - cpuBefore, "failures": tally.failures,
	}))
}

func argument(index int) float64 {
	value, err := strconv.ParseFloat(os.Args[index], 64)
	must(err)
	return value
}

func randomID() string {
	var id [32]byte
	for at := 0; at < len(id); at += 8 {
		binary.LittleEndian.PutUint64(id[at:], rand.Uint64())
	}
	for at, noise := range id {
		id[at] = "0123456789ABCDEF"[noise%16]
	}
	return string(id[:])
}

func cpuSeconds() float64 {
	var usage syscall.Rusage
	must(syscall.Getrusage(syscall.RUSAGE_SELF, &usage))
	return float64(usage.Utime.Nano()+usage.Stime.Nano()) / 1e9
}
