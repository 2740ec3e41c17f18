package bench

import (
	"context"
	"fmt"
	"slices"
	"time"

	azuresim "github.com/berth-csi/berth/internal/sim/azure"
	"github.com/berth-csi/berth/internal/sim/clouds"
)

// scenario is some work, and the targets for it.
type scenario struct {
	name, title string
	// waits is true if a run mostly waits, so that others can run beside it.
	waits bool
	// runs is zero for the usual number.
	runs int
	// openTo is the kind of other program that runs the scenario too.
	openTo string
	run    runFunc
}

type runFunc func(context.Context, *trial) (sample, error)

// sizes lets a test run every scenario small and fast.
type sizes struct {
	// speedup divides every time, and makes the buckets refill faster.
	speedup float64
	// stagger keeps the starts of side-by-side runs from competing for the CPU.
	stagger time.Duration

	fleetVMs, manyNodes, idleVMs, nodeDisks, attachments int
}

var fullSize = sizes{
	speedup: 1, stagger: 400 * time.Millisecond,
	fleetVMs: 500, manyNodes: 1000, idleVMs: 50, nodeDisks: 64, attachments: 10_000,
}

// disksPerVM is what a busy node has.
const disksPerVM = 16

// sec is that many of the real cloud's seconds.
func (z sizes) sec(n float64) time.Duration {
	return time.Duration(n * float64(time.Second) / z.speedup)
}

func catalogue(z sizes) []scenario {
	azure, vsphere := clouds.Azure(), clouds.VSphere()
	return slices.Concat(
		azureAttaches(z, "azure/attach/", "", azuresim.NoHints),
		azureAttaches(z, "azure/hinted/", ", with poll hints", azuresim.ShortHints),
		[]scenario{
			compared("azure/long-hint", "Attach 1, a 16 s operation whose poll says Retry-After 37",
				burst{kind: azure, operation: z.sec(16), hints: azuresim.LongHint, attaches: 1, limit: z.sec(18)}),
			{name: "azure/create", title: "Create, a 2 s operation", waits: true, openTo: azure.Name, run: azureCreate},
			azureSingle(z, 0.6, 1.1*0.6+0.7), azureSingle(z, 8.6, 1.1*8.6+0.7), azureSingle(z, 60, 1.15*60),
			{name: "azure/time/varying", title: "Attach 1 again and again, T from 0.6 to 20 s", waits: true, run: azureVarying},
			{name: "azure/trickle", title: "Attach 60 to one VM, 1.5 s apart", waits: true, run: azureTrickle},
			{name: "azure/baseline", title: "Attach 16 with one write per disk", waits: true, run: baseline(azure, z.sec(3))},

			compared("vsphere/attach/1", "Attach 1 on vSphere", burst{kind: vsphere, operation: z.sec(1), attaches: 1, limit: z.sec(1.3)}),
			compared("vsphere/attach/16", "Attach 16 at once on vSphere", burst{kind: vsphere, operation: z.sec(1), attaches: disksPerVM, limit: z.sec(3)}),
			{name: "vsphere/baseline", title: "Attach 16 with one task per disk", waits: true, run: baseline(vsphere, z.sec(1))},

			{name: "scale/azure", title: fmt.Sprintf("%d VMs with 16 disks each, all at once", z.fleetVMs), run: fleet(azure, z.sec(3))},
			{name: "scale/azure-workers", title: "The same, with 1,000 calls open at a time", runs: 1, run: fewWorkers},
			{name: "scale/vsphere", title: fmt.Sprintf("%d VMs with 16 disks each, all at once", z.fleetVMs), run: fleet(vsphere, z.sec(1))},
			{name: "attacher", title: fmt.Sprintf("%d attachments on a real API server", z.attachments), runs: 1, openTo: attacherKind, run: attacher},

			// These take their own medians, or count what does not vary.
			{name: "vsphere/create", title: "Round trips of a warm create", runs: 1, run: warmCreates},
			{name: "idle/azure", title: fmt.Sprintf("An idle controller with %d volumes", z.idleVMs*disksPerVM), runs: 1, run: idle(azure)},
			{name: "idle/vsphere", title: fmt.Sprintf("An idle controller with %d volumes", z.idleVMs*disksPerVM), runs: 1, run: idle(vsphere)},
			{name: "node/azure", title: "Stage on a VM that is full of disks", runs: 1, run: nodeStages(azure)},
			{name: "node/vsphere", title: "Stage on a VM that is full of disks", runs: 1, run: nodeStages(vsphere)},
		})
}

func compared(name, title string, work burst) scenario {
	return scenario{name: name, title: title, waits: true, openTo: work.kind.Name, run: work.run}
}

// azureAttaches are the usual kinds of work, with an operation time T of 3 s.
func azureAttaches(z sizes, group, note string, hints azuresim.Hints) []scenario {
	const t = 3
	work := func(attaches, detaches int, gap, limit float64) burst {
		return burst{kind: clouds.Azure(), operation: z.sec(t), hints: hints, attaches: attaches, detaches: detaches, gap: z.sec(gap), limit: z.sec(limit)}
	}
	return []scenario{
		compared(group+"1", "Attach 1"+note, work(1, 0, 0, 1.15*t)),
		compared(group+"16", "Attach 16 at once"+note, work(disksPerVM, 0, 0, 1.2*t)),
		compared(group+"16-apart", "Attach 16, 100 ms apart"+note, work(disksPerVM, 0, 0.1, 1.5+1.2*t)),
		compared(group+"mixed", "Detach 8 and attach 1"+note, work(1, 8, 0, 1.2*t)),
	}
}

func azureSingle(z sizes, t, limit float64) scenario {
	work := burst{kind: clouds.Azure(), operation: z.sec(t), attaches: 1, limit: z.sec(limit)}
	return scenario{name: fmt.Sprint("azure/time/", t), title: fmt.Sprintf("Attach 1, T = %v s", t), waits: true, run: work.run}
}
