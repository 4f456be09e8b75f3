apiVersion: v2
name: ullage
description: An LLM inference engine for Triton Inference Server, with an OpenAI-compatible API
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.27.0-0"
