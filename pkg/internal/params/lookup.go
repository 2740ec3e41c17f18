package params

import "strings"

// Lookup returns the trimmed value of one key, in any letter case, from a map that
// may hold others. Two spellings with different values are Invalid.
func Lookup(given map[string]string, name string) (string, error) {
	spellings := map[string]string{}
	for key, value := range given {
		if strings.EqualFold(strings.TrimSpace(key), name) {
			spellings[key] = value
		}
	}
	var found string
	err := Table[string]{{Name: name, Set: func(into *string, value string) error {
		*into = value
		return nil
	}}}.Parse(spellings, &found)
	return found, err
}
