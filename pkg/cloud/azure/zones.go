package azure

import (
	"cmp"
	"regexp"
	"strconv"

	"github.com/berth-csi/berth/pkg/cloud"
)

var (
	zoneLabelPattern = regexp.MustCompile(`^([a-z][a-z0-9]{0,62})-([1-9])$`)
	// faultDomainPattern matches the zone label of a node that has no zone.
	faultDomainPattern = regexp.MustCompile(`^[0-9]*$`)
)

// site is a region, and a zone of it or none.
type site struct {
	location, zone string
}

// chooseSite takes the first placement that lies in the class's region, if the
// class names one.
func chooseSite(placements []cloud.Placement, classLocation, configLocation string) (site, error) {
	zoneless := site{location: cmp.Or(classLocation, configLocation)}
	var label string
	for _, placement := range placements {
		own, hasOwn := placement.Topology[zoneKey]
		if label = own; !hasOwn {
			label = placement.Topology[wellKnownZoneKey]
		}
		if faultDomainPattern.MatchString(label) {
			return zoneless, nil
		}
		if parts := zoneLabelPattern.FindStringSubmatch(regionName(label)); parts != nil && (classLocation == "" || parts[1] == classLocation) {
			return site{parts[1], parts[2]}, nil
		}
	}
	if len(placements) > 0 {
		return site{}, cloud.Errorf(cloud.Invalid, "zone %.64q is not of the form %s-1; correct the class's allowedTopologies or location", label, zoneless.location)
	}
	return zoneless, nil
}

// reachOf lists the nodes that can attach a disk, in the official driver's form.
func reachOf(sku diskSKU, location, zone string) []cloud.Topology {
	switch {
	case sku.zoneRedundant():
		var reach []cloud.Topology
		for zone := 1; zone <= 4; zone++ {
			reach = append(reach, cloud.Topology{zoneKey: location + "-" + strconv.Itoa(zone)})
		}
		return append(reach, cloud.Topology{zoneKey: ""})
	case zone == "":
		return []cloud.Topology{{zoneKey: ""}}
	default:
		return []cloud.Topology{{zoneKey: location + "-" + zone}}
	}
}
