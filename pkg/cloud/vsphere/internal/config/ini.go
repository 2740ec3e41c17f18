package config

import (
	"bytes"
	"errors"
	"fmt"
	"regexp"
	"strings"

	"gopkg.in/gcfg.v1"
)

const howToQuote = `put the whole value in double quotes, and inside them write \\ for a backslash and \" for a quote`

var (
	sectionHeader  = regexp.MustCompile(`(?m)\A(?:[ \t]*(?:[;#].*)?\n)*[ \t]*\[|^\[[A-Za-z]`)
	credentialLine = regexp.MustCompile(`(?i)^\s*(password|user)\s*=\s*(.*?)\s*$`)
	// These are the two ways to write a value that gcfg reads as it stands.
	quotedValue = regexp.MustCompile(`^"(?:[^"\\]|\\["\\])*"\s*(?:[;#].*)?$`)
	bareValue   = regexp.MustCompile(`^[^"\\;#]*$`)
	// A user name holds no comment sign, so one that follows a space starts a comment.
	commentedUser = regexp.MustCompile(`^[^"\\;#]*\s[;#]`)
	// Pasted or single quotes are kept as part of the value, which is seldom meant.
	wrongQuotes = regexp.MustCompile(`^['‘“„].*['’”“]$`)
	bareToggle  = regexp.MustCompile(`(?im)^[ \t]*insecure-flag[ \t]*$`)
	iniPosition = regexp.MustCompile(`^(\d+):\d+: `)
)

func isINI(text []byte) bool { return sectionHeader.Match(text) }

func readINI(text []byte) (*file, error) {
	if err := checkCredentialQuoting(text); err != nil {
		return nil, err
	}
	// In gcfg a yes-or-no key on its own means yes.
	text = bareToggle.ReplaceAll(text, []byte("insecure-flag = true"))
	var written file
	err := gcfg.FatalOnly(gcfg.ReadInto(&written, bytes.NewReader(text)))
	if err == nil {
		return &written, nil
	}
	// The parser's own words can quote the text, so only the line number is kept.
	if position := iniPosition.FindStringSubmatch(err.Error()); position != nil {
		return nil, fmt.Errorf("line %s is neither a [Section] nor a key = value below one; if it has a backslash or a quote, %s", position[1], howToQuote)
	}
	return nil, errors.New("a key has no value; write each setting as key = value")
}

// checkCredentialQuoting refuses a credential that gcfg would cut or change without
// a word. Logins with the result would lock the account.
func checkCredentialQuoting(text []byte) error {
	for index, line := range strings.Split(string(text), "\n") {
		match := credentialLine.FindStringSubmatch(line)
		if match == nil {
			continue
		}
		key, value := strings.ToLower(match[1]), match[2]
		asWritten := quotedValue.MatchString(value) ||
			bareValue.MatchString(value) && !wrongQuotes.MatchString(value) ||
			key == "user" && commentedUser.MatchString(value)
		if !asWritten {
			return fmt.Errorf("line %d: the %s has a #, ;, quote or backslash, and would not be read as meant; quote it: %s", index+1, key, howToQuote)
		}
	}
	return nil
}
