package doctor

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/validation"

	"github.com/berth-csi/berth/pkg/cloud"
)

// identities compares what Nodes say of themselves with their VMs. Berth goes by
// the UUID alone, but people and cloud providers go by these.
type identities struct {
	byVMName, byHostName map[string]*machine
	byAddress            map[netip.Addr]*machine
	byVM                 map[cloud.VMID][]string
}

// mismatch is a field of a VM that its Node disagrees with.
type mismatch struct {
	field   string
	finding Finding
}

func newIdentities(machines []*machine) identities {
	ids := identities{map[string]*machine{}, map[string]*machine{}, map[netip.Addr]*machine{}, map[cloud.VMID][]string{}}
	for _, m := range machines {
		if m.err != nil {
			continue
		}
		ids.byVMName[shortName(m.vm.Name)], ids.byHostName[shortName(m.vm.HostName)] = m, m
		ids.byVM[m.vm.Ref.ID] = append(ids.byVM[m.vm.Ref.ID], m.node.Name)
		for _, address := range m.vm.Addresses {
			ids.byAddress[address] = m
		}
	}
	return ids
}

func (ids identities) check(m *machine) (findings []Finding) {
	if nodes := ids.byVM[m.vm.Ref.ID]; m.err == nil && len(nodes) > 1 {
		findings = append(findings, problem(CheckIdentity, "VM "+m.vm.Name, "the nodes %s all name this VM, so the disks of all go to it", some(nodes)).
			fix("delete the Node that is left over, or give each machine a UUID of its own"))
	}
	for _, mismatch := range ids.mismatches(m) {
		findings = append(findings, mismatch.finding)
	}
	return findings
}

func (ids identities) mismatches(m *machine) (found []mismatch) {
	if m.err != nil {
		return nil
	}
	if finding, wrong := providerIDFinding(m); wrong {
		found = append(found, mismatch{"providerID", finding})
	}
	name := shortName(m.node.Name)
	// An instance of a scale set has a name, such as pool_3, that no Node can have.
	if shortName(m.vm.Name) != name && len(validation.IsDNS1123Subdomain(strings.ToLower(m.vm.Name))) == 0 {
		found = append(found, mismatch{"name", differs(m, fmt.Sprintf("its VM is named %s", m.vm.Name), "name", ids.byVMName[name]).
			fix("rename the VM to %s; until then, find it by its UUID %s", m.node.Name, m.vm.Ref.UUID)})
	}
	if m.vm.HostName != "" && shortName(m.vm.HostName) != name {
		found = append(found, mismatch{"hostName", differs(m, fmt.Sprintf("the guest of its VM %s has the host name %s", m.vm.Name, m.vm.HostName), "host name", ids.byHostName[name]).
			fix("set the guest's host name to %s, or join the node again under its host name", m.node.Name)})
	}
	addresses := addressesOf(m.node)
	if len(addresses) > 0 && len(m.vm.Addresses) > 0 && !slices.ContainsFunc(addresses, func(a netip.Addr) bool { return slices.Contains(m.vm.Addresses, a) }) {
		cause := fmt.Sprintf("it has the address %s, and its VM %s has %s", some(texts(addresses)), m.vm.Name, some(texts(m.vm.Addresses)))
		found = append(found, mismatch{"addresses", differs(m, cause, "address", ids.byAddress[addresses[0]]).
			fix("give each VM a fixed address, and check kubelet's --node-ip")})
	}
	return found
}

// differs is a note, unless the Node's value leads to the VM of another node.
func differs(m *machine, cause, what string, other *machine) Finding {
	if other != nil {
		cause += fmt.Sprintf("; the Node's %s is that of VM %s, which runs node %s", what, other.vm.Name, other.node.Name)
	}
	return problem(CheckIdentity, describe("Node", m.node), "%s", cause).noteIf(other == nil)
}

func providerIDFinding(m *machine) (finding Finding, wrong bool) {
	have, want, object := m.node.Spec.ProviderID, m.vm.ProviderID, describe("Node", m.node)
	scheme, _, _ := strings.Cut(want, "://")
	switch {
	case want == "" || strings.EqualFold(have, want):
		return Finding{}, false
	case have == "":
		return problem(CheckProviderID, object, "it has no providerID; Berth needs none, but cloud providers and autoscalers do").
			fix(`kubectl patch node %s -p '{"spec":{"providerID":%q}}'`, m.node.Name, want).noteIf(true), true
	}
	// Some distributions set a providerID of their own, which names no VM.
	return problem(CheckProviderID, object, "its providerID is %s, but that of its VM %s is %s", have, m.vm.Name, want).
		fix("a providerID cannot be changed: drain and delete the Node, and start its kubelet with the providerID %s", want).
		noteIf(!strings.HasPrefix(have, scheme+"://")), true
}

func shortName(name string) string {
	host, _, _ := strings.Cut(strings.ToLower(name), ".")
	return host
}

func addressesOf(node *corev1.Node) (addresses []netip.Addr) {
	for _, entry := range node.Status.Addresses {
		if address, err := netip.ParseAddr(entry.Address); err == nil && !slices.Contains(addresses, address) {
			addresses = append(addresses, address)
		}
	}
	return addresses
}

func texts(addresses []netip.Addr) []string {
	all := make([]string, len(addresses))
	for i, address := range addresses {
		all[i] = address.String()
	}
	return all
}
