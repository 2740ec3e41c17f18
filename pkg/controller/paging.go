package controller

import (
	"encoding/base64"
	"slices"
	"strings"

	"github.com/berth-csi/berth/pkg/cloud"
)

const (
	// longestPage keeps a reply under the 4 MiB that gRPC clients take by default.
	longestPage = 5000
	tokenPrefix = "after-"
)

// pageRequest asks for the entries that sort after an ID, so that entries which
// come or go between pages do not shift the others.
type pageRequest struct {
	after string
	size  int
}

func parsePage(token string, maxEntries int32) (pageRequest, error) {
	if maxEntries < 0 {
		return pageRequest{}, cloud.Errorf(cloud.Invalid, "max_entries is negative")
	}
	request := pageRequest{size: longestPage}
	if maxEntries > 0 {
		request.size = min(int(maxEntries), longestPage)
	}
	if token == "" {
		return request, nil
	}
	encoded, ours := strings.CutPrefix(token, tokenPrefix)
	after, err := base64.RawURLEncoding.DecodeString(encoded)
	if !ours || err != nil || len(after) == 0 {
		// The spec asks for Aborted here.
		return pageRequest{}, cloud.Errorf(cloud.Busy, "starting_token %.64q is not from this driver; list again without one", token)
	}
	request.after = string(after)
	return request, nil
}

// page returns one page of the entries, and the token for the next if there is one.
func page[Entry any](request pageRequest, entries []Entry, idOf func(Entry) string) ([]Entry, string) {
	entries = slices.DeleteFunc(slices.Clone(entries), func(entry Entry) bool { return idOf(entry) <= request.after })
	slices.SortFunc(entries, func(a, b Entry) int { return strings.Compare(idOf(a), idOf(b)) })
	if len(entries) <= request.size {
		return entries, ""
	}
	last := idOf(entries[request.size-1])
	return entries[:request.size], tokenPrefix + base64.RawURLEncoding.EncodeToString([]byte(last))
}
