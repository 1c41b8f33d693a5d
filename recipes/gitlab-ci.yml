# Add to .gitlab-ci.yml. The runner's image has cachectl and the GPU stack.
# On GitLab's Free tier a job's own token may not download artifacts, so every job would start cold.
# There, set the masked CI/CD variable GITLAB_TOKEN to an access token with the read_api scope.
# Do not mark it as protected, or merge requests will not get it.
variables:
  CACHECTL_ROOT: $CI_PROJECT_DIR/.kernel-cache

default:
  before_script:
    - 'cachectl seed gitlab: --artifact kernel-cache --branch "$CI_DEFAULT_BRANCH" --optional'

test:
  rules:
    - if: $CI_PIPELINE_SOURCE == "merge_request_event"
  script:
    # Without `cachectl run`, a stored tilelang tuning would run its old code after an edit to a helper.
    - cachectl run -- pytest

# In every pipeline of the default branch: a job token sees the newest pipeline only.
kernel-cache:
  rules:
    - if: $CI_COMMIT_BRANCH == $CI_DEFAULT_BRANCH
  script:
    - cachectl run -- pytest
    - cachectl verify
    # Only what this run used. Or the kernels of old code would be passed on from pipeline to pipeline.
    - cachectl export --used-by last -o kernel-cache.parquet
  artifacts:
    paths: [kernel-cache.parquet]
    expire_in: 2 weeks
