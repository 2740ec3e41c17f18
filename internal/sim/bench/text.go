package bench

import (
	"fmt"
	"io"
	"math"
	"strconv"
	"strings"
	"text/tabwriter"
)

// WriteText prints each figure beside its target.
func (r Report) WriteText(to io.Writer) error {
	table := tabwriter.NewWriter(to, 0, 0, 2, ' ', 0)
	verdicts := map[Verdict]int{}
	for _, result := range r.Results {
		result.writeText(table)
		verdicts[result.Verdict]++
	}
	fmt.Fprintf(table, "Medians, with Berth's range over the runs, on %d CPUs. The clouds are simulated.\n", r.CPUs)
	fmt.Fprintf(table, "Scenarios: %d hold, %d miss, %d failed, %d skipped, %d without a target.\n",
		verdicts[Holds], verdicts[Misses], verdicts[Failed], verdicts[Skipped], verdicts[Measured])
	return table.Flush()
}

func (r Result) writeText(table io.Writer) {
	fmt.Fprintf(table, "%s: %s (runs: %d, load: %.1f)\n", r.Name, r.Title, r.Runs, r.Load)
	if len(r.Figures) > 0 {
		fmt.Fprintf(table, "  %-28s\t%s\trange\ttarget\t\t%s\n", "", berthName, strings.Join(r.Programs[1:], "\t"))
	}
	for _, figure := range r.Figures {
		own, spread := figure.Values[berthName], ""
		if low, high := number(own.Min), number(own.Max); low != high {
			spread = low + " to " + high
		}
		cells := []string{"  " + figure.Name, figure.show(own.Median), spread, figure.target(), string(figure.Verdict)}
		for _, program := range r.Programs[1:] {
			cell := "-"
			if value, ok := figure.Values[program]; ok {
				cell = figure.show(value.Median)
			}
			cells = append(cells, cell)
		}
		fmt.Fprintln(table, strings.Join(cells, "\t")+"\t")
	}
	for _, program := range r.Programs {
		if problem, ok := r.Problems[program]; ok {
			fmt.Fprintf(table, "  %s, %s: %s\n", r.Verdict, program, problem)
		}
	}
	fmt.Fprintln(table)
}

func (f Figure) target() string {
	switch {
	case f.AtMost != nil:
		return "<= " + f.show(*f.AtMost)
	case f.AtLeast != nil:
		return ">= " + f.show(*f.AtLeast)
	default:
		return ""
	}
}

func (f Figure) show(value float64) string { return strings.TrimSpace(number(value) + " " + f.Unit) }

// number keeps about three digits.
func number(value float64) string {
	decimals := 2
	switch size := math.Abs(value); {
	case value == math.Trunc(value) || size >= 100:
		decimals = 0
	case size >= 20:
		decimals = 1
	case size < 0.1:
		decimals = 3
	}
	return strconv.FormatFloat(value, 'f', decimals, 64)
}
