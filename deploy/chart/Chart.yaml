apiVersion: v2
name: anteroom
description: An admission gateway, autoscaler and GPU webhook for LLM inference
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.30.0-0"
