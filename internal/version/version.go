// Package version says which build of Berth this is.
package version

import "runtime/debug"

// stamp is set by the Makefile through the linker.
var stamp string

// String returns the stamped version, or else the one that Go recorded.
func String() string {
	if stamp != "" {
		return stamp
	}
	if info, ok := debug.ReadBuildInfo(); ok && info.Main.Version != "" && info.Main.Version != "(devel)" {
		return info.Main.Version
	}
	return "devel"
}
