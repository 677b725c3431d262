apiVersion: v2
name: sealgate
description: Sealgate's servers on Confidential Containers, and its key broker
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.27.0-0"
