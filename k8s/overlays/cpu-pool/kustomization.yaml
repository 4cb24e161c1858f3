apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: triptych
resources: [../cpu]
components: [../../components/pool]
