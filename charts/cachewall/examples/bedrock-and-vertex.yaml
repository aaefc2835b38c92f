# On EKS: Claude on Bedrock through the pod's IAM role, and Gemini on Vertex AI through workload identity federation.
# The Secret `google` has the file that `gcloud iam workload-identity-pools create-cred-config` writes when it is given
# --credential-source-file=/cachewall/identity/token. That file holds no key.
image:
  repository: registry.example.com/cachewall
serviceAccount:
  annotations:
    eks.amazonaws.com/role-arn: arn:aws:iam::123456789012:role/cachewall
  tokenAudience: https://iam.googleapis.com/projects/123456789/locations/global/workloadIdentityPools/eks/providers/prod
secretMounts: [google]
config:
  upstreams:
    bedrock:
      kind: bedrock
      urls: https://bedrock-runtime.us-east-1.amazonaws.com
      aws: web_identity
    vertex:
      kind: vertex
      urls: https://aiplatform.googleapis.com/v1/projects/my-project/locations/global
      google: {file: ../keys/google/credentials.json}
  models:
    claude: {upstream: bedrock, name: "us.anthropic.claude-sonnet-4-5-20250929-v1:0", fallbacks: [gemini]}
    gemini: {upstream: vertex, name: gemini-2.5-flash}
tenants:
  acme:
    api_keys: []   # the sha256: line from `cachewall key`
