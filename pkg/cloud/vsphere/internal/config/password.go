package config

import (
	"fmt"
	"io"
	"log/slog"
	"unique"
)

const redacted = "[redacted]"

// Password is a secret that does not print. Equal passwords compare equal.
type Password struct {
	// A handle is a pointer inside, so even fmt's walk through an unexported
	// field, which calls no methods, shows only an address.
	text unique.Handle[string]
}

// NewPassword wraps a secret.
func NewPassword(text string) Password {
	if text == "" {
		return Password{}
	}
	return Password{unique.Make(text)}
}

// Reveal returns the secret, for a login and nothing else.
func (p Password) Reveal() string {
	if p == (Password{}) {
		return ""
	}
	return p.text.Value()
}

// Format hides the secret from every fmt verb.
func (Password) Format(state fmt.State, _ rune) { _, _ = io.WriteString(state, redacted) }

// LogValue hides the secret from slog.
func (Password) LogValue() slog.Value { return slog.StringValue(redacted) }

// MarshalText hides the secret from JSON and YAML.
func (Password) MarshalText() ([]byte, error) { return []byte(redacted), nil }
