package chaos

import (
	"context"
	"maps"
	"math"
	"math/rand/v2"
	"path"
	"strings"
	"sync"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/peer"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
)

// dice are the random choices of one goroutine.
type dice struct{ *rand.Rand }

func newDice(seed, stream uint64) dice { return dice{rand.New(rand.NewPCG(seed, stream))} }

func (d dice) fork() dice { return newDice(d.Uint64(), d.Uint64()) }

func (d dice) chance(probability float64) bool { return d.Float64() < probability }

// between is as likely to give a time in one order of magnitude as in another.
func (d dice) between(least, most time.Duration) time.Duration {
	return time.Duration(float64(least) * math.Pow(float64(most)/float64(least), d.Float64()))
}

func pick[Item any](d dice, items ...Item) Item { return items[d.IntN(len(items))] }

// step is one thing that Kubernetes asks for, again and again until it succeeds.
type step struct {
	method  string
	request proto.Message
	// object is the volume in whose history the step goes, and about is what it says there.
	object, about string
	// node is nil for a call to the controller.
	node *node
	// giveUp is asked after each failure. Nil means never.
	giveUp func(failure error) bool
	// forgettable means that a final error may end the step, as it does for a sidecar
	// once the user has deleted the object. A sidecar that restarts with its controller
	// forgets such an object whatever the driver does, so that case is left out.
	forgettable bool
	// deadline, if set, replaces the usual one.
	deadline time.Duration
}

func once(error) bool { return true }

// isFinal is true of an error after which the sidecars take it that nothing was
// made, and stop trying if the claim has been deleted.
func isFinal(err error) bool {
	switch status.Code(err) {
	case codes.Canceled, codes.DeadlineExceeded, codes.Unavailable, codes.Aborted:
		return false
	default:
		return true
	}
}

// caller makes the calls for one volume at a time.
type caller struct {
	*world
	dice
	// unsettled are the controllers that may still be at work on an earlier step.
	unsettled map[*process]bool
}

// alongside runs two pieces of work at once, as different sidecars would.
func (c *caller) alongside(side func(*caller), main func()) {
	other := &caller{c.world, c.fork(), maps.Clone(c.unsettled)}
	var running sync.WaitGroup
	running.Go(func() { side(other) })
	main()
	running.Wait()
	maps.Copy(c.unsettled, other.unsettled)
}

// attempt is one call.
type attempt[Response any] struct {
	controller *process
	response   *Response
	err        error
}

// ask returns every successful answer, of which there are two if a duplicate got
// one as well, and none if it gave up or the run has ended.
func ask[Response any](c *caller, s step) (answers []*Response) {
	failedLast := map[*process]bool{}
	defer c.settle(s, failedLast)
	for tries := 1; c.ctx.Err() == nil && (s.node == nil || !s.node.gone.Load()); tries++ {
		attempts := make([]attempt[Response], 1)
		if c.stormy() && c.chance(0.15) {
			attempts = make([]attempt[Response], 2)
		}
		var running sync.WaitGroup
		for i := range attempts {
			own := c.fork()
			running.Go(func() {
				time.Sleep(time.Duration(i) * own.between(50*time.Microsecond, timeScale(s)))
				a := &attempts[i]
				a.response = new(Response)
				a.controller, a.err = c.send(own, s, tries, a.response)
			})
		}
		running.Wait()
		for _, a := range attempts {
			if failedLast[a.controller] = a.err != nil; a.err == nil {
				answers = append(answers, a.response)
			}
		}
		if len(answers) > 0 || len(attempts) == 1 && c.givesUp(s, attempts[0].err, len(failedLast)) {
			break
		}
		c.pause(20 * time.Millisecond << min(tries, 5))
	}
	return answers
}

func (c *caller) givesUp(s step, failure error, controllersAsked int) bool {
	return s.giveUp != nil && s.giveUp(failure) || s.forgettable && controllersAsked == 1 && isFinal(failure) && c.stormy()
}

// timeScale is a little more than a call takes when all goes well.
func timeScale(s step) time.Duration {
	if s.node != nil {
		return 40 * time.Millisecond
	}
	return 300 * time.Millisecond
}

func (c *caller) settle(s step, failedLast map[*process]bool) {
	if s.node != nil || strings.Contains(s.method, "Get") || strings.Contains(s.method, "List") {
		return
	}
	maps.Copy(c.unsettled, failedLast)
	maps.DeleteFunc(c.unsettled, func(controller *process, failed bool) bool { return controller == nil || !failed })
}

func (c *caller) send(d dice, s step, tries int, response any) (controller *process, err error) {
	deadline := 50 * timeScale(s) << min(tries/2, 5)
	if s.deadline > 0 {
		deadline = s.deadline
	} else if c.stormy() && d.chance(0.12) {
		deadline = d.between(timeScale(s)/100, timeScale(s))
	}
	var conn *grpc.ClientConn
	var to string
	if s.node != nil {
		conn, to = s.node.conn, s.node.vm.Name
	} else if controller = c.chooseController(d); controller != nil {
		conn, to = controller.Conn, controller.name
	} else {
		return nil, c.ctx.Err()
	}

	ctx, cancel := context.WithTimeout(c.ctx, deadline)
	defer cancel()
	var reached peer.Peer
	began := time.Now()
	err = conn.Invoke(ctx, s.method, s.request, response, grpc.Peer(&reached), grpc.WaitForReady(s.node != nil))
	method, result := path.Base(s.method), status.Convert(err)
	c.history.note(s.object, "%s %s (%s, %d ms): %s %s", method, s.about, to, time.Since(began).Milliseconds(), result.Code(), result.Message())
	if reached.Addr != nil {
		c.sent.Add(1)
		c.figures.calls.add(method, 1)
		c.figures.answers.add(result.Code().String(), 1)
	}
	if strings.Contains(result.Message(), "hit a bug in Berth") {
		c.checker.violate(crash, s.object, "%s", result.Message())
	}
	return controller, err
}

// chooseController returns any controller that serves. The same step may go to two
// at once, but a volume's next step waits while another controller may still be at
// work on its last one: no driver could order the two, and the Lease rules it out.
func (c *caller) chooseController(d dice) *process {
	for ; c.ctx.Err() == nil; c.pause(20 * time.Millisecond) {
		serving := c.controllers.all()
		if len(serving) == 0 {
			continue
		}
		if chosen := pick(d, serving...); !c.othersAtWork(chosen) {
			return chosen
		}
	}
	return nil
}

func (c *caller) othersAtWork(chosen *process) bool {
	for other := range c.unsettled {
		select {
		case <-other.silent:
		default:
			if other != chosen {
				return true
			}
		}
	}
	return false
}
