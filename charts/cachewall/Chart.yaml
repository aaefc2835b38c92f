apiVersion: v2
name: cachewall
description: A multi-tenant gateway for LLM APIs that keeps each tenant's prompt cache apart
type: application
version: 0.2.0
appVersion: 0.2.0
kubeVersion: ">=1.30.0-0"
