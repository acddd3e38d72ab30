package k8s

import (
	"encoding/json"
	"slices"
	"time"
)

// These types hold as much of Kubernetes' API as the tests use.

type metadata struct {
	Name   string            `json:"name,omitempty"`
	UID    string            `json:"uid,omitempty"`
	Labels map[string]string `json:"labels,omitempty"`
}

type object struct {
	APIVersion string   `json:"apiVersion"`
	Kind       string   `json:"kind"`
	Metadata   metadata `json:"metadata"`
}

type podTemplate struct {
	Metadata metadata `json:"metadata"`
	Spec     podSpec  `json:"spec"`
}

type podSpec struct {
	NodeName                      string          `json:"nodeName"`
	RuntimeClassName              string          `json:"runtimeClassName,omitempty"`
	RestartPolicy                 string          `json:"restartPolicy"`
	ActiveDeadlineSeconds         int             `json:"activeDeadlineSeconds,omitempty"`
	TerminationGracePeriodSeconds int             `json:"terminationGracePeriodSeconds,omitempty"`
	ShareProcessNamespace         bool            `json:"shareProcessNamespace,omitempty"`
	InitContainers                []container     `json:"initContainers,omitempty"`
	Containers                    []container     `json:"containers"`
	Volumes                       json.RawMessage `json:"volumes"`
}

type container struct {
	Name            string             `json:"name"`
	Image           string             `json:"image"`
	ImagePullPolicy string             `json:"imagePullPolicy"`
	Command         []string           `json:"command"`
	Stdin           bool               `json:"stdin,omitempty"`
	TTY             bool               `json:"tty,omitempty"`
	RestartPolicy   string             `json:"restartPolicy,omitempty"`
	Resources       resources          `json:"resources,omitzero"`
	Lifecycle       map[string]handler `json:"lifecycle,omitempty"`
	LivenessProbe   *probe             `json:"livenessProbe,omitempty"`
	ReadinessProbe  *probe             `json:"readinessProbe,omitempty"`
	Env             json.RawMessage    `json:"env"`
	VolumeMounts    json.RawMessage    `json:"volumeMounts"`
}

type resources struct {
	Requests map[string]string `json:"requests,omitempty"`
	Limits   map[string]string `json:"limits,omitempty"`
}

type handler struct {
	Exec struct {
		Command []string `json:"command"`
	} `json:"exec"`
}

type probe struct {
	handler
	PeriodSeconds    int `json:"periodSeconds"`
	TimeoutSeconds   int `json:"timeoutSeconds"`
	FailureThreshold int `json:"failureThreshold"`
}

// pod is a pod as `kubectl get` shows it.
type pod struct {
	Metadata metadata
	Status   struct {
		Phase, Reason         string
		InitContainerStatuses []containerStatus
		ContainerStatuses     []containerStatus
	}
}

type containerStatus struct {
	Name, ContainerID string
	Ready             bool
	RestartCount      int
	Resources         resources
	State, LastState  containerState
}

type containerState struct {
	Waiting    *struct{ Reason, Message string }
	Running    *struct{ StartedAt time.Time }
	Terminated *termination
}

type termination struct {
	ExitCode              int
	Reason, Message       string
	StartedAt, FinishedAt time.Time
}

type event struct {
	Reason, Message string
	InvolvedObject  metadata
}

func (p pod) containers() []containerStatus {
	return slices.Concat(p.Status.InitContainerStatuses, p.Status.ContainerStatuses)
}

// container returns the status of a container, which is empty until the kubelet reports one.
func (p pod) container(name string) containerStatus {
	for _, status := range p.containers() {
		if status.Name == name {
			return status
		}
	}
	return containerStatus{}
}

func (p pod) String() string {
	text, _ := json.Marshal(p)
	return string(text)
}
