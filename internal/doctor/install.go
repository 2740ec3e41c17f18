package doctor

import (
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/spf13/pflag"
	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/berth-csi/berth/internal/volumesource"
	"github.com/berth-csi/berth/pkg/cloud"
)

// The chart's labels.
const (
	labelName      = "app.kubernetes.io/name"
	labelInstance  = "app.kubernetes.io/instance"
	labelComponent = "app.kubernetes.io/component"
	berthName      = "berth"
)

// install is a controller's Deployment, and what its flags say.
type install struct {
	*appsv1.Deployment
	container corev1.Container

	cloud, driver            string
	configFile, configSecret string
	clusterID                cloud.ClusterID
}

func isBerth(object metav1.Object, component string) bool {
	return object.GetLabels()[labelName] == berthName && object.GetLabels()[labelComponent] == component
}

func installOf(deployment *appsv1.Deployment) (*install, bool) {
	containers := deployment.Spec.Template.Spec.Containers
	at := slices.IndexFunc(containers, func(c corev1.Container) bool { return c.Name == "controller" })
	if at < 0 || !isBerth(deployment, "controller") {
		return nil, false
	}
	found := &install{Deployment: deployment, container: containers[at]}
	flags := pflag.NewFlagSet("", pflag.ContinueOnError)
	flags.ParseErrorsAllowlist.UnknownFlags = true
	flags.Usage = func() {}
	flags.StringVar(&found.cloud, "cloud", "", "")
	flags.StringVar(&found.driver, "driver-name", "", "")
	flags.StringVar(&found.configFile, "cloud-config", "", "")
	flags.StringVar(&found.configSecret, "cloud-config-secret", "kube-system/azure-cloud-provider", "")
	flags.StringVar((*string)(&found.clusterID), "cluster-id", "", "")
	err := flags.Parse(found.container.Args)
	platform, known := platformNamed(found.cloud)
	if found.cloud = platform.name; found.driver == "" {
		found.driver = platform.driver
	}
	return found, known && err == nil
}

func platformNamed(name string) (platform, bool) {
	at := slices.IndexFunc(platforms, func(p platform) bool { return strings.EqualFold(p.name, name) })
	if at < 0 {
		return platform{}, false
	}
	return platforms[at], true
}

// owns is true of the install's own pods and workloads of one component.
func (i *install) owns(object metav1.Object, component string) bool {
	return i != nil && isBerth(object, component) && object.GetNamespace() == i.Namespace && object.GetLabels()[labelInstance] == i.Labels[labelInstance]
}

// identify settles the install, the cloud and the driver's name.
func (e *exam) identify() (err error) {
	if e.install, err = e.findInstall(); err != nil {
		return err
	}
	name := e.options.Cloud
	if e.driver = e.options.Driver; e.install != nil {
		name, e.driver = e.install.cloud, e.install.driver
	} else if name == "" {
		name = e.cluster.guessCloud()
	}
	var known bool
	if e.platform, known = platformNamed(name); !known {
		return errors.New("found no install of Berth, and cannot tell which cloud the cluster is on; pass --cloud azure or --cloud vsphere, and --cloud-config FILE")
	}
	if e.driver == "" {
		e.driver = e.platform.driver
	}
	return nil
}

func (e *exam) findInstall() (*install, error) {
	matches := func(given, value string) bool { return given == "" || given == value }
	var installs []*install
	for _, deployment := range e.cluster.deployments {
		if found, ok := installOf(deployment); ok && matches(e.options.Cloud, found.cloud) && matches(e.options.Driver, found.driver) {
			installs = append(installs, found)
		}
	}
	if local := filter(installs, func(i *install) bool { return i.Namespace == e.options.PodNamespace }); len(local) > 0 {
		installs = local
	}
	switch len(installs) {
	case 0:
		return nil, nil
	case 1:
		return installs[0], nil
	}
	var choices []string
	for _, found := range installs {
		choices = append(choices, describe("Deployment", found)+" serves "+found.driver)
	}
	return nil, fmt.Errorf("found several installs: %s; choose one with --driver-name, and remove any that shares its name with another", some(choices))
}

// guessCloud returns the one cloud of which the cluster shows signs, or "".
func (c *cluster) guessCloud() string {
	likely := filter(platforms, func(p platform) bool {
		return named(c.drivers, p.driver) != nil ||
			slices.ContainsFunc(c.classes, func(class *storagev1.StorageClass) bool { return volumesource.OwnsClass(class, p.driver) }) ||
			slices.ContainsFunc(c.nodes, func(node *corev1.Node) bool { return strings.HasPrefix(node.Spec.ProviderID, p.providerScheme) })
	})
	if len(likely) != 1 {
		return ""
	}
	return likely[0].name
}

// controllerLogs is the command that shows what a container of the controller's pods has logged.
func (e *exam) controllerLogs(container string) string {
	namespace := "NAMESPACE"
	if e.install != nil {
		namespace = e.install.Namespace
	}
	return fmt.Sprintf("kubectl -n %s logs -l %s=%s,%s=controller -c %s --tail=100", namespace, labelName, berthName, labelComponent, container)
}

// controllerFindings says why no controller can be at work.
func (e *exam) controllerFindings() []Finding {
	if e.install == nil || e.install.Status.ReadyReplicas > 0 {
		return nil
	}
	object := describe("Deployment", e.install)
	if replicas := e.install.Spec.Replicas; replicas != nil && *replicas == 0 {
		return []Finding{problem(CheckController, object, "it is scaled to zero, so no disk is created, attached or detached").
			fix("kubectl -n %s scale deployment %s --replicas=2", e.install.Namespace, e.install.Name)}
	}
	for _, pod := range e.cluster.berthPods {
		if e.install.owns(pod, "controller") {
			return []Finding{problem(CheckController, object, "no controller is ready: in pod %s, %s", pod.Name, whyNotReady(pod)).
				fix("see kubectl -n %s describe pod %s, and %s", pod.Namespace, pod.Name, e.controllerLogs("controller"))}
		}
	}
	return []Finding{problem(CheckController, object, "it has no pod").
		fix("see why with kubectl -n %s events --types=Warning", e.install.Namespace)}
}

func (e *exam) checkInstall() {
	if e.install == nil {
		return
	}
	e.add(e.controllerFindings()...)
	object := "CSIDriver " + e.driver
	switch driver := named(e.cluster.drivers, e.driver); {
	case driver == nil && e.cluster.knows.drivers:
		e.add(problem(CheckController, object, "it does not exist, so Kubernetes has the wrong settings for the driver").
			fix("run helm upgrade on the release, which makes it again"))
	case driver != nil && driver.Spec.AttachRequired != nil && !*driver.Spec.AttachRequired:
		e.add(problem(CheckController, object, "attachRequired is false, so Kubernetes never asks for a disk to be attached").
			fix("delete the CSIDriver, and run helm upgrade on the release"))
	}
}

func lastLine(text string) string {
	text = strings.TrimSpace(text)
	return text[strings.LastIndex(text, "\n")+1:]
}
