apiVersion: v2
name: triptych
description: A serving cluster for multimodal language models
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.30.0-0"
