apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: triptych
resources: [../gpu]
components: [../../components/pool]
