package azure

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"regexp"
	"strings"

	"github.com/Azure/azure-sdk-for-go/sdk/azcore"
	"github.com/Azure/azure-sdk-for-go/sdk/azidentity"
)

// loginMethod is a way to log in, named as messages name it.
type loginMethod string

const (
	workloadIdentity  loginMethod = "workload identity"
	managedIdentity   loginMethod = "managed identity"
	clientSecret      loginMethod = "client secret"
	clientCertificate loginMethod = "client certificate"
)

// identity is who Berth logs in as.
type identity struct {
	method         loginMethod
	tenant, client string
	// secret is the client secret, or the certificate's password.
	secret string
	// file holds the federated token or the certificate.
	file string
}

// String keeps the secret out of anything that prints an identity.
func (i identity) String() string {
	if i.client == "" {
		return "the system-assigned " + string(i.method)
	}
	if _, isUUID := parseVMUUID(i.client); isUUID || i.method == managedIdentity {
		return fmt.Sprintf("%s %s", i.method, i.client)
	}
	// What is not a UUID may be a secret in the wrong key.
	return "the " + string(i.method) + " of aadClientId"
}

var tenantPattern = regexp.MustCompile(`^[A-Za-z0-9][-.A-Za-z0-9]*$`)

// chooseIdentity takes the first method that is set up, in the official driver's order.
func chooseIdentity(values configValues, getenv func(string) string) (identity, error) {
	setting := func(variable, key string) string { return cmp.Or(strings.TrimSpace(getenv(variable)), values[key]) }
	federated, federatedErr := values.flag("useFederatedWorkloadIdentityExtension")
	managed, managedErr := values.flag("useManagedIdentityExtension")
	if err := cmp.Or(federatedErr, managedErr); err != nil {
		return identity{}, err
	}
	id := identity{tenant: setting("AZURE_TENANT_ID", "tenantId"), client: setting("AZURE_CLIENT_ID", "aadClientId")}
	switch secret := setting("AZURE_CLIENT_SECRET", "aadClientSecret"); {
	case federated || getenv("AZURE_FEDERATED_TOKEN_FILE") != "":
		id.method, id.file = workloadIdentity, setting("AZURE_FEDERATED_TOKEN_FILE", "aadFederatedTokenFile")
		if id.file == "" {
			return identity{}, errors.New("workload identity has no token file; set aadFederatedTokenFile, or label the pod azure.workload.identity/use=true")
		}
	case managed:
		return identity{method: managedIdentity, client: values["userAssignedIdentityID"]}, nil
	case secret != "":
		id.method, id.secret = clientSecret, secret
	case values["aadClientCertPath"] != "":
		id.method, id.file, id.secret = clientCertificate, values["aadClientCertPath"], values["aadClientCertPassword"]
	default:
		return identity{}, errors.New("it names no way to log in; set useFederatedWorkloadIdentityExtension, useManagedIdentityExtension, aadClientSecret or aadClientCertPath")
	}
	if !tenantPattern.MatchString(id.tenant) || id.client == "" {
		return identity{}, fmt.Errorf("a %s needs a valid tenantId and aadClientId; set them, or AZURE_TENANT_ID and AZURE_CLIENT_ID", id.method)
	}
	return id, nil
}

// credential reads the identity's file afresh, so that a rotated one is used.
// A private cloud's authority is unknown to Microsoft's instance discovery.
func (i identity) credential(options azcore.ClientOptions, private bool) (azcore.TokenCredential, error) {
	var content []byte
	if i.file != "" {
		var err error
		if content, err = os.ReadFile(i.file); err != nil {
			return nil, fmt.Errorf("%w; mount that file into the controller", err)
		}
	}
	switch i.method {
	case workloadIdentity:
		return azidentity.NewWorkloadIdentityCredential(&azidentity.WorkloadIdentityCredentialOptions{
			ClientOptions: options, DisableInstanceDiscovery: private, TenantID: i.tenant, ClientID: i.client, TokenFilePath: i.file,
		})
	case managedIdentity:
		managed := &azidentity.ManagedIdentityCredentialOptions{ClientOptions: options}
		if strings.HasPrefix(i.client, "/") {
			managed.ID = azidentity.ResourceID(i.client)
		} else if i.client != "" {
			managed.ID = azidentity.ClientID(i.client)
		}
		return azidentity.NewManagedIdentityCredential(managed)
	case clientCertificate:
		certificates, key, err := azidentity.ParseCertificates(content, []byte(i.secret))
		if err != nil {
			return nil, fmt.Errorf("%s holds no certificate and RSA key that can be read; use PEM, or PKCS#12 with the right aadClientCertPassword", i.file)
		}
		return azidentity.NewClientCertificateCredential(i.tenant, i.client, certificates, key,
			&azidentity.ClientCertificateCredentialOptions{ClientOptions: options, DisableInstanceDiscovery: private, SendCertificateChain: true})
	default:
		return azidentity.NewClientSecretCredential(i.tenant, i.client, i.secret,
			&azidentity.ClientSecretCredentialOptions{ClientOptions: options, DisableInstanceDiscovery: private})
	}
}
