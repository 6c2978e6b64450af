apiVersion: v2
name: kvrelay
description: Disaggregated LLM serving, as Kubernetes workloads or on KubeRay
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.27.0-0"
