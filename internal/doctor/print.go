package doctor

import (
	"bytes"
	"cmp"
	"encoding/json"
	"fmt"
	"io"
	"slices"
	"strconv"
	"strings"
	"text/tabwriter"
	"time"
	"unicode"
	"unicode/utf16"

	"k8s.io/apimachinery/pkg/api/resource"
	"k8s.io/apimachinery/pkg/util/duration"
)

// Printable escapes what a terminal would obey, or would show in a misleading
// order. Anyone who can create a pod can put such text into an event.
func Printable(text string) string {
	var safe strings.Builder
	for _, r := range text {
		if unicode.IsGraphic(r) {
			safe.WriteRune(r)
		} else {
			safe.WriteString(strings.Trim(strconv.QuoteRuneToASCII(r), "'"))
		}
	}
	return safe.String()
}

// WriteJSON writes the report with its text unchanged, but escaped for a terminal.
func (r *Report) WriteJSON(w io.Writer) error {
	var plain, safe bytes.Buffer
	encoder := json.NewEncoder(&plain)
	encoder.SetEscapeHTML(false)
	encoder.SetIndent("", "  ")
	if err := encoder.Encode(r); err != nil {
		return err
	}
	for _, r := range plain.String() {
		if r == '\n' || unicode.IsGraphic(r) {
			safe.WriteRune(r)
			continue
		}
		for _, unit := range utf16.AppendRune(nil, r) {
			fmt.Fprintf(&safe, `\u%04x`, unit)
		}
	}
	_, err := safe.WriteTo(w)
	return err
}

// WriteText writes the report for a person.
func (r *Report) WriteText(w io.Writer) error {
	var p page
	printTable(&p, r.Nodes, NodeRow.cells, "NODE", "VM UUID", "VM NAME", "HOST NAME", "IPS", "ZONE", "POWER", "USED", "FREE", "MISMATCH")
	printTable(&p, r.Volumes, VolumeRow.cells, "DISK", "PV", "CLAIM", "SIZE", "HOLDER", "AGE", "STATE")
	printTable(&p, r.Snapshots, SnapshotRow.cells, "SNAPSHOT", "SIZE", "AGE")
	for _, chain := range r.Chains {
		p.line("Volume %s", chain.Volume)
		printTable(&p, chain.Links, Link.cells, "LINK", "STATE", "DETAIL")
	}
	for _, finding := range r.Findings {
		p.line("%s  %s", strings.ToUpper(string(finding.Severity)), finding.Object)
		p.line("  Cause: %s", finding.Cause)
		p.line("  Fix:   %s\n", finding.Fix)
	}
	for _, skip := range r.Skipped {
		p.line("SKIPPED  %s: %s\n", skip.What, skip.Why)
	}
	p.line("%s", r.summary())
	_, err := p.WriteTo(w)
	return err
}

func (r *Report) summary() string {
	switch problems := r.Problems(); {
	case problems == 1:
		return "1 problem found."
	case problems > 1:
		return fmt.Sprintf("%d problems found.", problems)
	case len(r.Skipped) > 0:
		return "No problem found in what was checked."
	default:
		return "No problem found."
	}
}

// page is the one way to the terminal, and makes all that passes printable.
type page struct{ bytes.Buffer }

func (p *page) line(format string, texts ...string) {
	args := make([]any, len(texts))
	for i, text := range texts {
		args[i] = Printable(text)
	}
	fmt.Fprintf(p, format+"\n", args...)
}

func printTable[Row any](p *page, rows []Row, cellsOf func(Row) []string, headings ...string) {
	if len(rows) == 0 {
		return
	}
	table := tabwriter.NewWriter(p, 0, 0, 2, ' ', 0)
	fmt.Fprintln(table, strings.Join(headings, "\t"))
	for _, row := range rows {
		cells := cellsOf(row)
		for i, cell := range cells {
			cells[i] = Printable(cmp.Or(cell, "-"))
		}
		fmt.Fprintln(table, strings.Join(cells, "\t"))
	}
	_ = table.Flush() // A buffer takes all.
	p.line("")
}

func (n NodeRow) cells() []string {
	own := strings.Join(n.Addresses, ",")
	if n.VM == nil {
		return []string{n.Name, "", "", "", own, n.Zone, "", "", "", ""}
	}
	return []string{
		n.Name, string(n.VM.UUID), n.VM.Name, n.VM.HostName, cmp.Or(strings.Join(n.VM.Addresses, ","), own), n.Zone,
		string(n.VM.Power), strconv.Itoa(n.VM.SlotsUsed), strconv.Itoa(n.VM.SlotsFree), strings.Join(n.Mismatches, ","),
	}
}

func (v VolumeRow) cells() []string {
	var holders []string
	for _, holder := range v.Holders {
		holders = append(holders, cmp.Or(holder.Node, "VM "+cmp.Or(holder.VMName, string(holder.VM))))
	}
	slices.Sort(holders)
	return []string{cmp.Or(v.Name, string(v.Disk)), v.PersistentVolume, v.Claim, size(v.Bytes), strings.Join(holders, ","), age(v.Created), string(v.State)}
}

func (s SnapshotRow) cells() []string { return []string{string(s.ID), size(s.Bytes), age(s.Created)} }

func (l Link) cells() []string { return []string{l.Link, string(l.State), l.Detail} }

func size(bytes int64) string {
	if bytes == 0 {
		return ""
	}
	return resource.NewQuantity(bytes, resource.BinarySI).String()
}

func age(created *time.Time) string {
	if created == nil {
		return ""
	}
	return duration.HumanDuration(max(0, time.Since(*created)))
}
