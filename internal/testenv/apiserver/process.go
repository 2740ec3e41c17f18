package apiserver

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"syscall"
)

// Process is a child that dies with this process, however that ends.
type Process struct {
	command *exec.Cmd
	log     string
	ended   chan struct{}
}

// StartProcess runs a program in dir, with its output in a file there.
func StartProcess(dir, program string, args ...string) (*Process, error) {
	log, err := os.CreateTemp(dir, filepath.Base(program)+"-*.log")
	if err != nil {
		return nil, err
	}
	defer log.Close()
	p := &Process{command: exec.Command(program, args...), log: log.Name(), ended: make(chan struct{})}
	p.command.Dir, p.command.Stdout, p.command.Stderr = dir, log, log
	p.command.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}

	started := make(chan error)
	go func() {
		// The signal comes when the thread that started the child ends.
		runtime.LockOSThread()
		defer runtime.UnlockOSThread()
		err := p.command.Start()
		started <- err
		if err == nil {
			_ = p.command.Wait() // Err reports how it ended.
			close(p.ended)
		}
	}()
	if err := <-started; err != nil {
		return nil, err
	}
	return p, nil
}

// PID returns the process's ID.
func (p *Process) PID() int { return p.command.Process.Pid }

// Err is nil while the process runs, and then has the end of its output.
func (p *Process) Err() error {
	select {
	case <-p.ended:
	default:
		return nil
	}
	const tail = 2000
	output, _ := os.ReadFile(p.log) // The exit status is worth having without it.
	return fmt.Errorf("%s ended (%s): %s", p.command.Path, p.command.ProcessState, output[max(0, len(output)-tail):])
}

// Kill ends the process, waits for it, and returns what it used.
func (p *Process) Kill() *os.ProcessState {
	_ = p.command.Process.Kill() // It may have ended already.
	<-p.ended
	return p.command.ProcessState
}
