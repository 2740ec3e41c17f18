package doctor

import (
	"context"
	"fmt"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	"k8s.io/apimachinery/pkg/util/validation"

	"github.com/berth-csi/berth/internal/volumesource"
	"github.com/berth-csi/berth/pkg/cloud"
)

// Subject is a pod or a claim.
type Subject struct {
	IsPod           bool
	Namespace, Name string
}

// ParseSubject reads pod/NAME or pvc/NAME, in any of kubectl's spellings.
func ParseSubject(text string) (Subject, error) {
	kind, name, _ := strings.Cut(text, "/")
	isPod := slices.Contains([]string{"pod", "pods", "po"}, strings.ToLower(kind))
	isClaim := slices.Contains([]string{"pvc", "persistentvolumeclaim", "persistentvolumeclaims"}, strings.ToLower(kind))
	if (!isPod && !isClaim) || len(validation.IsDNS1123Subdomain(name)) > 0 {
		return Subject{}, fmt.Errorf("cannot explain %.100q; give pod/NAME or pvc/NAME, and the namespace with -n", text)
	}
	return Subject{IsPod: isPod, Name: name}, nil
}

// Explain follows each volume of a pod, or one claim, to the first broken link.
func Explain(ctx context.Context, options Options, subject Subject) (*Report, error) {
	return examine(ctx, options, scope{pods: true, events: true, namespace: subject.Namespace}, func(e *exam) error {
		trails, err := e.trailsOf(subject)
		e.report.Chains = []Chain{}
		for _, t := range trails {
			e.report.Chains = append(e.report.Chains, t.follow(ctx))
		}
		if err == nil && len(trails) == 0 {
			e.skip("pod "+subject.Name, "it has no claim and no in-tree disk")
		}
		return err
	})
}

func (e *exam) trailsOf(subject Subject) (trails []*trail, err error) {
	machines := map[string]*machine{}
	if !subject.IsPod {
		if named(e.cluster.claims, subject.Name) == nil {
			return nil, notFound("claim", subject, namesOf(e.cluster.claims))
		}
		return []*trail{{exam: e, machines: machines, name: subject.Name, claimName: subject.Name, pod: e.consumerOf(subject.Name)}}, nil
	}
	pod := named(e.cluster.pods, subject.Name)
	if pod == nil {
		return nil, notFound("pod", subject, namesOf(e.cluster.pods))
	}
	for i := range pod.Spec.Volumes {
		source := &pod.Spec.Volumes[i]
		t := &trail{exam: e, machines: machines, name: source.Name, pod: pod, claimName: volumesource.ClaimName(pod, source), ephemeral: source.Ephemeral != nil}
		if t.volume = e.volumeOfPod(pod, source); t.claimName != "" || t.volume != nil {
			trails = append(trails, t)
		}
	}
	return trails, nil
}

func notFound(kind string, subject Subject, others []string) error {
	hint := "choose the namespace with -n"
	if len(others) > 0 {
		hint = fmt.Sprintf("did you mean %s? Or %s", nearest(subject.Name, others), hint)
	}
	return fmt.Errorf("namespace %s has no %s %s; %s", subject.Namespace, kind, subject.Name, hint)
}

// consumerOf returns a pod that uses a claim, for choice one that is waiting.
func (e *exam) consumerOf(claim string) (consumer *corev1.Pod) {
	for _, pod := range e.cluster.pods {
		if uses(pod, claim) && (consumer == nil || (hasMounted(consumer) && !hasMounted(pod))) {
			consumer = pod
		}
	}
	return consumer
}

func uses(pod *corev1.Pod, claim string) bool {
	return claim != "" && !hasEnded(pod) &&
		slices.ContainsFunc(pod.Spec.Volumes, func(source corev1.Volume) bool { return volumesource.ClaimName(pod, &source) == claim })
}

// trail is the way along one chain. Each link fills in what the next one needs.
type trail struct {
	*exam
	name, claimName string
	ephemeral       bool
	// pod is nil for a claim that none uses.
	pod *corev1.Pod
	// machines are shared by the trails of one pod, so that its VM is read once.
	machines map[string]*machine

	claim      *corev1.PersistentVolumeClaim
	class      *storagev1.StorageClass
	volume     *volume
	disk       *cloud.Volume
	attachment *storagev1.VolumeAttachment
	node       *corev1.Node
	machine    *machine
}

// verdict is the result of one link.
type verdict struct {
	state  LinkState
	detail string
	// findings are the cause of a broken link. On a waiting one they are a symptom,
	// which counts only if no later link shows the cause.
	findings []Finding
	// last ends the chain, though nothing is broken.
	last bool
}

func holds(format string, args ...any) verdict {
	return verdict{state: LinkOK, detail: fmt.Sprintf(format, args...)}
}

func waits(format string, args ...any) verdict {
	return verdict{state: LinkWaiting, detail: fmt.Sprintf(format, args...)}
}

func skips(format string, args ...any) verdict {
	return verdict{state: LinkSkipped, detail: fmt.Sprintf(format, args...)}
}

func breaks(findings ...Finding) verdict {
	for i := range findings {
		findings[i].Severity = Problem // What stops this pod is no mere note.
	}
	return verdict{state: LinkBroken, detail: findings[0].Object, findings: findings}
}

func (v verdict) end() verdict {
	v.last = true
	return v
}

func (v verdict) because(symptoms ...Finding) verdict {
	v.findings = symptoms
	return v
}

func (t *trail) follow(ctx context.Context) Chain {
	links := []struct {
		name  string
		check func(context.Context) verdict
	}{
		{"claim", t.claimLink}, {"class", t.classLink}, {"volume", t.volumeLink}, {"attachment", t.attachmentLink},
		{"vm", t.vmLink}, {"slot", t.slotLink}, {"device", t.deviceLink}, {"mount", t.mountLink},
	}
	chain, suspect := Chain{Volume: t.name}, -1
	var symptoms []Finding
	for i, link := range links {
		v := link.check(ctx)
		chain.Links = append(chain.Links, Link{link.name, v.state, v.detail})
		if v.state == LinkBroken {
			t.add(v.findings...)
			return chain
		}
		if suspect < 0 && len(v.findings) > 0 {
			suspect, symptoms = i, v.findings
		}
		if v.last {
			break
		}
	}
	if suspect >= 0 {
		chain.Links = chain.Links[:suspect+1]
		chain.Links[suspect].State = LinkBroken
		t.add(symptoms...)
	}
	return chain
}

// machineOf reads a node's VM, once.
func (t *trail) machineOf(ctx context.Context, node *corev1.Node) *machine {
	if t.machines[node.Name] == nil {
		t.machines[node.Name] = t.readMachines(ctx, []*corev1.Node{node})[0]
	}
	return t.machines[node.Name]
}

// controllerTrouble looks for what would keep the controller from any work on these machines.
func (t *trail) controllerTrouble(ctx context.Context, machines ...*machine) []Finding {
	c := t.cluster
	if t.install == nil && c.knows.deployments && len(c.registrations) == 0 {
		return []Finding{problem(CheckController, "driver "+t.driver, "it is not installed").fix("install Berth's chart")}
	}
	access := t.diagnoseAccess(ctx, machines)
	// A refused login has been reported already, and is a cause here too.
	login := filter(t.report.Findings, func(f Finding) bool { return f.Check == CheckCloudAccess || f.Check == CheckCloudConfig })
	return slices.Concat(login, t.controllerFindings(), access)
}
