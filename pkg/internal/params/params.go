// Package params parses class parameters from a table, so that every key either
// acts or is refused, and a misspelling is answered with the nearest valid word.
package params

import (
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"

	"github.com/agnivade/levenshtein"

	"github.com/berth-csi/berth/pkg/cloud"
)

// Key is one parameter of a class that parses into a T.
type Key[T any] struct {
	// Name is the documented spelling. Letter case is ignored.
	Name    string
	Aliases []string
	// Set stores a value, which has been trimmed. Nil means that the key is
	// accepted and has no effect.
	Set func(into *T, value string) error
}

// Table is every key of one kind of class.
type Table[T any] []Key[T]

// Parse applies the parameters to into. Its errors are of kind Invalid.
func (t Table[T]) Parse(given cloud.Parameters, into *T) error {
	writtenAs := map[string]string{}
	for _, written := range slices.Sorted(maps.Keys(given)) {
		key, ok := t.Find(written)
		if !ok {
			return cloud.Errorf(cloud.Invalid, "unknown parameter %s", choices(written, t.Names()))
		}
		value := strings.TrimSpace(given[written])
		if earlier, twice := writtenAs[key.Name]; twice && strings.TrimSpace(given[earlier]) != value {
			return cloud.Errorf(cloud.Invalid, "parameters %q and %q set the same thing to different values; remove one", earlier, written)
		}
		writtenAs[key.Name] = written
		if key.Set == nil {
			continue
		}
		if err := key.Set(into, value); err != nil {
			return cloud.Errorf(cloud.Invalid, "parameter %s: %w", key.Name, err)
		}
	}
	return nil
}

// Find returns the key that a user's spelling names.
func (t Table[T]) Find(written string) (Key[T], bool) {
	matches := func(name string) bool { return strings.EqualFold(name, strings.TrimSpace(written)) }
	for _, key := range t {
		if matches(key.Name) || slices.ContainsFunc(key.Aliases, matches) {
			return key, true
		}
	}
	return Key[T]{}, false
}

// Names returns the documented spelling of every key.
func (t Table[T]) Names() []string {
	names := make([]string, len(t))
	for i, key := range t {
		names[i] = key.Name
	}
	return names
}

// OneOf returns the valid value that equals value but for letter case.
func OneOf[Value ~string](value string, valid ...Value) (Value, error) {
	words := make([]string, len(valid))
	for i, candidate := range valid {
		if strings.EqualFold(string(candidate), value) {
			return candidate, nil
		}
		words[i] = string(candidate)
	}
	return "", fmt.Errorf("unknown value %s", choices(value, words))
}

// Bool parses true or false.
func Bool(value string) (bool, error) {
	word, err := OneOf(value, "true", "false")
	return word == "true", err
}

// Int parses a whole number within bounds.
func Int(value string, least, most int64) (int64, error) {
	number, err := strconv.ParseInt(value, 10, 64)
	if err != nil || number < least || number > most {
		return 0, fmt.Errorf("%.64q is not a whole number from %d to %d", value, least, most)
	}
	return number, nil
}

// Nearest returns the valid word that takes the fewest edits to reach.
func Nearest(written string, valid []string) string {
	// The distance costs the product of the lengths, and input can be long.
	written = strings.ToLower(fmt.Sprintf("%.64s", written))
	nearest, least := "", -1
	for _, word := range valid {
		if distance := levenshtein.ComputeDistance(written, strings.ToLower(word)); least < 0 || distance < least {
			nearest, least = word, distance
		}
	}
	return nearest
}

func choices(written string, valid []string) string {
	// Keys with a prefix are set by the sidecars, so they are no help to a user.
	typed := slices.DeleteFunc(slices.Clone(valid), func(word string) bool { return strings.HasPrefix(word, "csi.storage.k8s.io/") })
	return fmt.Sprintf("%.64q; did you mean %q? Valid: %s", written, Nearest(written, valid), strings.Join(typed, ", "))
}
