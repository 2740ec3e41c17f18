// Package kernel runs the node against a real kernel's SCSI and NVMe drivers, under
// QEMU. Its tests have the build tag "kernel".
package kernel
