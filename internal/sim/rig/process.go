// Package rig runs the real berth program against a simulated cloud, and drives
// it as Kubernetes would. The demo, the benchmark and the tests share it.
package rig

import (
	"context"
	"fmt"
	"os"
	"os/exec"
	"runtime"
	"syscall"
)

// Process is a child that dies with this process, however that ends.
type Process struct {
	command *exec.Cmd
	log     string
	ended   chan struct{}
}

// Start runs a program, and appends its output to the log file. The program gets
// only PATH and env, so that no credential or cluster of this machine reaches it.
func Start(log string, env []string, program string, args ...string) (*Process, error) {
	output, err := os.OpenFile(log, os.O_WRONLY|os.O_CREATE|os.O_APPEND, 0o600)
	if err != nil {
		return nil, err
	}
	defer output.Close()
	command := exec.Command(program, args...)
	command.Env = append([]string{"PATH=" + os.Getenv("PATH") + ":/usr/sbin:/sbin"}, env...)
	command.Stdout, command.Stderr = output, output
	command.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL, Setpgid: true}

	p := &Process{command: command, log: log, ended: make(chan struct{})}
	started := make(chan error)
	go func() {
		// The death signal is sent when the thread that started the child ends.
		runtime.LockOSThread()
		defer runtime.UnlockOSThread()
		defer close(p.ended)
		err := command.Start()
		if started <- err; err == nil {
			_ = command.Wait() // ProcessState has the result.
		}
	}()
	if err := <-started; err != nil {
		return nil, err
	}
	return p, nil
}

// PID returns the process's ID.
func (p *Process) PID() int { return p.command.Process.Pid }

// Ended is closed once the process has exited.
func (p *Process) Ended() <-chan struct{} { return p.ended }

// Wait returns how the process ended, and what it used.
func (p *Process) Wait() *os.ProcessState {
	<-p.ended
	return p.command.ProcessState
}

// Kill sends SIGKILL, and waits.
func (p *Process) Kill() *os.ProcessState {
	_ = p.command.Process.Kill() // It may have ended already.
	return p.Wait()
}

// Stop asks the process to end, and returns an error unless it does so cleanly.
func (p *Process) Stop() error {
	_ = p.command.Process.Signal(syscall.SIGTERM) // It may have ended already.
	if !p.Wait().Success() {
		return p.failure()
	}
	return nil
}

// Log returns the output so far.
func (p *Process) Log() string {
	text, _ := os.ReadFile(p.log) // No log is no output.
	return string(text)
}

func (p *Process) failure() error {
	log := p.Log()
	return fmt.Errorf("%s ended with %s:\n%s", p.command, p.Wait(), log[max(0, len(log)-2000):])
}

// while returns a context that ends when the process does.
func (p *Process) while(ctx context.Context) (context.Context, context.CancelFunc) {
	ctx, cancel := context.WithCancelCause(ctx)
	go func() {
		select {
		case <-p.ended:
			cancel(p.failure())
		case <-ctx.Done():
		}
	}()
	return ctx, func() { cancel(nil) }
}
