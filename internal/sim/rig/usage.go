package rig

import (
	"fmt"
	"os"
	"regexp"
	"strconv"
	"time"

	"golang.org/x/sys/unix"
)

// Usage is what a process has used so far. Memory is in bytes, and includes the
// pages of the program itself.
type Usage struct {
	RSS, PeakRSS int64
	CPU          time.Duration
}

var residentLines = regexp.MustCompile(`VmHWM:\s+(\d+) kB\s+VmRSS:\s+(\d+) kB`)

// Usage fails once the process has ended.
func (p *Process) Usage() (Usage, error) { return UsageOf(p.PID()) }

// UsageOf asks a running process, since the peak that is reported at its exit
// includes the memory of the parent that it was forked from.
func UsageOf(pid int) (Usage, error) {
	status, _ := os.ReadFile(fmt.Sprintf("/proc/%d/status", pid)) // No file is no match.
	match := residentLines.FindSubmatch(status)
	// The ID of the process's CPU clock, as clock_getcpuclockid makes it.
	clock := int32(^pid<<3 | 2)
	var cpu unix.Timespec
	if match == nil || unix.ClockGettime(clock, &cpu) != nil {
		return Usage{}, fmt.Errorf("process %d has ended", pid)
	}
	peak, _ := strconv.ParseInt(string(match[1]), 10, 64) // Only digits matched.
	now, _ := strconv.ParseInt(string(match[2]), 10, 64)
	return Usage{RSS: now << 10, PeakRSS: peak << 10, CPU: time.Duration(cpu.Nano())}, nil
}
