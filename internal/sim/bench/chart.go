package bench

import (
	"errors"
	"fmt"
	"html"
	"io"
	"slices"
	"strings"
)

const (
	chartWidth = 720
	barsLeft   = 16
	barsWidth  = 560
	barHeight  = 14
	barPitch   = 17
	// longestBar is the ratio at which a bar is cut off.
	longestBar = 5.0
)

var otherColours = []string{"#8c959f", "#c4cad1", "#d4a72c", "#a475f9"}

// WriteChart draws, as SVG, the ratio to the floor of each scenario that several
// programs ran, or of every one that has a ratio if Berth ran alone.
func (r Report) WriteChart(to io.Writer) error {
	results := slices.DeleteFunc(slices.Clone(r.Results), func(result Result) bool { return result.ratios() == nil })
	alone := func(result Result) bool { return len(result.Programs) == 1 }
	if compared := slices.DeleteFunc(slices.Clone(results), alone); len(compared) > 0 {
		results = compared
	}
	if len(results) == 0 {
		return errors.New("none of these scenarios has a ratio to chart; add one such as azure/attach")
	}
	var body strings.Builder
	y := 40
	for _, result := range results {
		y = result.draw(&body, y)
	}
	_, err := fmt.Fprintf(to, `<svg xmlns="http://www.w3.org/2000/svg" width="%[1]d" height="%[2]d" viewBox="0 0 %[1]d %[2]d" font-family="sans-serif" font-size="12" fill="#1f2328">
<rect width="%[1]d" height="%[2]d" fill="#fff"/>
<text x="%[3]d" y="24" font-size="14" font-weight="bold">Time as a multiple of the simulated cloud's own (dashed). Shorter is better.</text>
%[4]s</svg>
`, chartWidth, y+8, barsLeft, body.String())
	return err
}

func (r Result) ratios() map[string]Value {
	for _, figure := range r.Figures {
		if figure.Name == ratioToFloor {
			return figure.Values
		}
	}
	return nil
}

// draw adds a group of bars below y, and returns where it ends.
func (r Result) draw(svg io.Writer, y int) int {
	x := func(ratio float64) float64 { return barsLeft + min(ratio, longestBar)/longestBar*barsWidth }
	fmt.Fprintf(svg, "<text x=\"%d\" y=\"%d\" font-weight=\"bold\">%s</text>\n", barsLeft, y+14, html.EscapeString(r.Title))
	y += 20
	top := y
	for i, program := range r.Programs {
		value, ok := r.ratios()[program]
		if !ok {
			continue
		}
		colour := "#0969da"
		if i > 0 {
			colour = otherColours[(i-1)%len(otherColours)]
		}
		fmt.Fprintf(svg, "<rect x=\"%d\" y=\"%d\" width=\"%.0f\" height=\"%d\" fill=\"%s\"/><text x=\"%.0f\" y=\"%d\">%.2f %s</text>\n",
			barsLeft, y, x(value.Median)-barsLeft, barHeight, colour, x(value.Median)+6, y+barHeight-3, value.Median, html.EscapeString(program))
		y += barPitch
	}
	fmt.Fprintf(svg, "<path d=\"M%.0f %dV%d\" stroke=\"#1f2328\" stroke-dasharray=\"3 2\"/>\n", x(1), top-2, y)
	return y + 4
}
