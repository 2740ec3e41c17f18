package main

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"os"

	"github.com/spf13/cobra"

	"github.com/berth-csi/berth/internal/sim/bench"
)

type benchFlags struct {
	options             bench.Options
	list                bool
	others, json, chart string
}

func benchCommand() *cobra.Command {
	var f benchFlags
	command := &cobra.Command{
		Use:   "bench [SCENARIO or GROUP]...",
		Short: "Measure Berth against its speed and memory targets",
		Long:  "Runs real processes against the simulated clouds, prints each figure beside its target, and fails if one is missed.",
		RunE:  f.run,
	}
	flags := command.Flags()
	flags.BoolVar(&f.list, "list", false, "list the scenarios")
	flags.StringVar(&f.options.Berth, "berth", "", "`path` of the berth program (default: beside this one)")
	flags.IntVar(&f.options.Runs, "runs", 0, "runs of each scenario (default: 3, or 1 for those with an API server)")
	flags.StringVar(&f.others, "others", "", "JSON `file` that lists other drivers or attachers to measure")
	flags.StringVar(&f.json, "json", "", "also write the figures to this `file`, as JSON")
	flags.StringVar(&f.chart, "chart", "", "also write a chart to this `file`, as SVG")
	return command
}

func (f *benchFlags) run(command *cobra.Command, names []string) (err error) {
	if f.list {
		for _, scenario := range bench.Scenarios() {
			fmt.Fprintf(command.OutOrStdout(), "%-24s%s\n", scenario.Name, scenario.Title)
		}
		return nil
	}
	f.options.Only, f.options.Progress = names, command.ErrOrStderr()
	if f.options.Berth, err = findBerth(f.options.Berth); err != nil {
		return err
	}
	if f.others != "" {
		if f.options.Others, err = bench.ReadPrograms(f.others); err != nil {
			return err
		}
	}
	report, err := bench.Run(command.Context(), f.options)
	if err != nil {
		return err
	}
	return errors.Join(report.WriteText(command.OutOrStdout()), f.writeJSON(report), f.writeChart(report), report.Err())
}

func (f *benchFlags) writeJSON(report bench.Report) error {
	if f.json == "" {
		return nil
	}
	text, err := json.MarshalIndent(report, "", "  ")
	if err != nil {
		return err
	}
	return os.WriteFile(f.json, append(text, '\n'), 0o644)
}

func (f *benchFlags) writeChart(report bench.Report) error {
	if f.chart == "" {
		return nil
	}
	var svg bytes.Buffer
	if err := report.WriteChart(&svg); err != nil {
		return err
	}
	return os.WriteFile(f.chart, svg.Bytes(), 0o644)
}
