# Add to .gitlab-ci.yml. The runner's image has cachectl and the GPU stack.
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
    - cachectl export -o kernel-cache.parquet
  artifacts:
    paths: [kernel-cache.parquet]
    expire_in: 2 weeks
