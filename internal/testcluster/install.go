package testcluster

import (
	"context"
	_ "embed"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/berth-csi/berth/internal/nodefacts"
)

const (
	// Release is the Helm release's name.
	Release = "berth"
	// ValuesFile has the chart's values for this cluster, all but the cloud config.
	ValuesFile = Dir + "/values.yaml"

	chartDir = "deploy/chart"
	// noPluginLabel keeps the node plugin off a node.
	noPluginLabel = "no-berth"
)

//go:embed values.yaml
var valuesTemplate string

func (c *Cluster) firstInstall(ctx context.Context) error {
	if err := c.writeValues(); err != nil {
		return err
	}
	if err := c.awaitNodes(ctx); err != nil {
		return err
	}
	if err := c.Install(ctx); err != nil {
		return err
	}
	_, err := c.Run(ctx, "kubectl", "create", "--filename=deploy/examples/"+string(c.Kind)+".yaml")
	return errors.Join(err, c.AwaitDriver(ctx))
}

func (c *Cluster) writeValues() error {
	values := map[string]string{
		"CLOUD": string(c.Kind), "BERTH_IMAGE": BerthImage, "VM_ROOT": vmRoot, "CA_FILE": c.caFile,
		"NO_PLUGIN_LABEL": noPluginLabel, "STORAGE_CAPACITY": fmt.Sprint(c.Kind == VSphere),
	}
	if c.Kind == Azure {
		values["METADATA_URL"] = "http://" + metadataAddress
	}
	// The controller's user reads the CA at the path that the config names.
	return errors.Join(os.Chmod(c.caFile, 0o644), writeFile(ValuesFile, fill(valuesTemplate, values)))
}

func fill(template string, values map[string]string) []byte {
	return []byte(os.Expand(template, func(name string) string { return values[name] }))
}

func (c *Cluster) awaitNodes(ctx context.Context) error {
	var failed error
	err := await(ctx, func() error {
		for _, node := range c.Nodes {
			if failed = node.failure(); failed != nil {
				return nil
			}
			if _, err := c.Client.StorageV1().CSINodes().Get(ctx, node.Name, metav1.GetOptions{}); err != nil {
				return fmt.Errorf("the kubelet of %s has not registered: %w", node.Name, err)
			}
		}
		return nil
	})
	return errors.Join(err, failed)
}

// Install installs or upgrades the chart, and waits for its pods. Values that an
// earlier call set through helmArgs are dropped.
func (c *Cluster) Install(ctx context.Context, helmArgs ...string) error {
	_, err := c.Run(ctx, "helm", append([]string{
		"upgrade", "--install", Release, chartDir, "--namespace=" + c.Kind.Namespace(), "--create-namespace", "--wait", "--timeout=4m",
		"--values=" + ValuesFile, "--set-file=cloudConfig.content=" + c.Cloud.ConfigFile(),
	}, helmArgs...)...)
	return err
}

// AwaitDriver waits until every node has registered the driver with its VM's ID
// and a limit, and has lost the start-up taint.
func (c *Cluster) AwaitDriver(ctx context.Context) error {
	return await(ctx, func() error {
		var err error
		for _, node := range c.Nodes {
			err = errors.Join(err, node.checkDriver(ctx))
		}
		return err
	})
}

// StopPlugin removes the node plugin from a node, and waits until kubelet has noticed.
func (n *Node) StopPlugin(ctx context.Context) error {
	if err := n.patchLabel(ctx, `"true"`); err != nil {
		return err
	}
	return await(ctx, func() error {
		entry, err := n.Registration(ctx)
		if entry != nil {
			return fmt.Errorf("the driver is still registered on %s", n.Name)
		}
		return err
	})
}

// StartPlugin lets the node plugin back on a node. AwaitDriver waits for it.
func (n *Node) StartPlugin(ctx context.Context) error { return n.patchLabel(ctx, "null") }

func (n *Node) patchLabel(ctx context.Context, jsonValue string) error {
	patch := fmt.Appendf(nil, `{"metadata": {"labels": {%q: %s}}}`, noPluginLabel, jsonValue)
	_, err := n.cluster.Client.CoreV1().Nodes().Patch(ctx, n.Name, types.MergePatchType, patch, metav1.PatchOptions{})
	return err
}

// Registration returns the driver's entry in the node's CSINode, or nil.
func (n *Node) Registration(ctx context.Context) (*storagev1.CSINodeDriver, error) {
	csiNode, err := n.cluster.Client.StorageV1().CSINodes().Get(ctx, n.Name, metav1.GetOptions{})
	if err != nil {
		return nil, err
	}
	for _, entry := range csiNode.Spec.Drivers {
		if entry.Name == n.cluster.Kind.Driver() {
			return &entry, nil
		}
	}
	return nil, nil
}

func (n *Node) checkDriver(ctx context.Context) error {
	entry, err := n.Registration(ctx)
	if err != nil {
		return err
	}
	if want := string(n.VM().NodeID); entry == nil || !strings.EqualFold(entry.NodeID, want) || entry.Allocatable == nil {
		return fmt.Errorf("%s has registered %v, want the ID %s and a limit", n.Name, entry, want)
	}
	node, err := n.cluster.Client.CoreV1().Nodes().Get(ctx, n.Name, metav1.GetOptions{})
	if err != nil {
		return err
	}
	startup := nodefacts.StartupTaint(n.cluster.Kind.Driver())
	if slices.ContainsFunc(node.Spec.Taints, func(taint corev1.Taint) bool { return taint.Key == startup }) {
		return fmt.Errorf("%s still has the taint %s", n.Name, startup)
	}
	return nil
}
