apiVersion: v2
name: kvbaton
description: A prefill/decode disaggregated inference server, exact on every path
type: application
version: 0.3.0
appVersion: 0.3.0
kubeVersion: ">=1.27.0-0"
