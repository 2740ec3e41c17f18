// Package rpcstatus is the one place where error kinds become gRPC codes.
package rpcstatus

import (
	"context"
	"errors"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/berth-csi/berth/pkg/cloud"
)

var codeOf = map[cloud.Kind]codes.Code{
	cloud.Internal:        codes.Internal,
	cloud.Invalid:         codes.InvalidArgument,
	cloud.OutOfRange:      codes.OutOfRange,
	cloud.NotFound:        codes.NotFound,
	cloud.AlreadyExists:   codes.AlreadyExists,
	cloud.Precondition:    codes.FailedPrecondition,
	cloud.Exhausted:       codes.ResourceExhausted,
	cloud.Unauthenticated: codes.Unauthenticated,
	cloud.Denied:          codes.PermissionDenied,
	cloud.Busy:            codes.Aborted,
	cloud.Unavailable:     codes.Unavailable,
	// The sidecars take Unavailable as "may still happen", so they keep retrying
	// and leak nothing.
	cloud.Uncertain: codes.Unavailable,
}

// From returns err as a gRPC status error, and nil for nil.
func From(err error) error {
	if err == nil {
		return nil
	}
	code := codeOf[cloud.KindOf(err)]
	if code == codes.Internal {
		switch {
		case errors.Is(err, context.DeadlineExceeded):
			code = codes.DeadlineExceeded
		case errors.Is(err, context.Canceled):
			code = codes.Canceled
		}
	}
	return status.Error(code, err.Error())
}
