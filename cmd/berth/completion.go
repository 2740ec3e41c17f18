package main

import (
	"context"
	"errors"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/metadata"

	"github.com/berth-csi/berth/internal/doctor"
)

// completionTimeout keeps a cluster that does not answer from hanging the shell.
const completionTimeout = 5 * time.Second

func (f *operatorFlags) registerCompletions(command *cobra.Command) {
	const noFiles = cobra.ShellCompDirectiveNoFileComp
	cobra.CheckErr(errors.Join(
		command.RegisterFlagCompletionFunc("output", cobra.FixedCompletions([]cobra.Completion{string(outputTable), string(outputJSON)}, noFiles)),
		command.RegisterFlagCompletionFunc("namespace", func(command *cobra.Command, _ []string, typed string) ([]cobra.Completion, cobra.ShellCompDirective) {
			return completions("", f.names(command.Context(), "namespaces", ""), typed), noFiles
		}),
		command.RegisterFlagCompletionFunc("context", func(_ *cobra.Command, _ []string, typed string) ([]cobra.Completion, cobra.ShellCompDirective) {
			config, _ := f.connection.ToRawKubeConfigLoader().RawConfig() // A completion has nowhere to show an error.
			return completions("", slices.Sorted(maps.Keys(config.Contexts)), typed), noFiles
		}),
	))
}

func (f *operatorFlags) completeSubject(command *cobra.Command, args []string, typed string) ([]cobra.Completion, cobra.ShellCompDirective) {
	kind, _, hasKind := strings.Cut(typed, "/")
	resource := map[string]string{"pod": "pods", "pvc": "persistentvolumeclaims"}[kind]
	namespace, _, err := f.connection.ToRawKubeConfigLoader().Namespace()
	switch {
	case len(args) == 0 && !hasKind:
		return completions("", []string{"pod/", "pvc/"}, typed), cobra.ShellCompDirectiveNoFileComp | cobra.ShellCompDirectiveNoSpace
	case len(args) > 0 || resource == "" || err != nil:
		return nil, cobra.ShellCompDirectiveNoFileComp
	}
	return completions(kind+"/", f.names(command.Context(), resource, namespace), typed), cobra.ShellCompDirectiveNoFileComp
}

// names lists the objects of a core resource, or none if it cannot.
func (f *operatorFlags) names(ctx context.Context, resource, namespace string) (names []string) {
	config, err := f.connection.ToRESTConfig()
	if err != nil {
		return nil
	}
	client, err := metadata.NewForConfig(config)
	if err != nil {
		return nil
	}
	ctx, cancel := context.WithTimeout(ctx, completionTimeout)
	defer cancel()
	list, err := client.Resource(corev1.SchemeGroupVersion.WithResource(resource)).Namespace(namespace).List(ctx, metav1.ListOptions{})
	if err != nil {
		return nil
	}
	for _, item := range list.Items {
		names = append(names, item.Name)
	}
	return names
}

func completions(prefix string, names []string, typed string) (matching []cobra.Completion) {
	for _, name := range names {
		if strings.HasPrefix(prefix+name, typed) {
			matching = append(matching, doctor.Printable(prefix+name))
		}
	}
	return matching
}
