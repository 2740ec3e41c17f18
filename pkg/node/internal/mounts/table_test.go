package mounts

import "testing"

func TestMountThatOneReadingSkipsIsStillFound(t *testing.T) {
	whole, torn := Table{{Path: "/"}, {Path: "/staged"}}, Table{{Path: "/"}}
	for _, readings := range [][]Table{{torn, whole}, {whole, torn}} {
		table, err := readFor("/staged", func() (next Table, _ error) {
			next, readings = readings[0], readings[1:]
			return next, nil
		})
		if _, mounted := table.At("/staged"); !mounted || err != nil {
			t.Errorf("got %v, %v", table, err)
		}
	}
}
