site_name: jaxrl
strict: true
use_directory_urls: false
hooks: [tools/site.py]
theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer, navigation.tabs, search.highlight]
extra_css: [site.css]
markdown_extensions:
  - pymdownx.superfences
  - toc:
      permalink: true
validation:
  anchors: warn
  omitted_files: warn
not_in_nav: reference/api/jaxrl*
nav:
  - Home: README.md
  - Start:
      - start/installing.md
      - start/tutorial.md
      - start/concepts.md
      - start/choosing.md
      - start/stable-baselines3.md
      - start/cleanrl.md
      - start/d3rlpy.md
      - start/pytorch.md
  - Guides:
      - Run experiments:
          - guides/training.md
          - guides/defaults.md
          - guides/shell.md
          - guides/resuming.md
          - guides/sweeps.md
          - guides/schedules.md
          - guides/tuning.md
          - guides/logging.md
          - guides/scaling.md
      - Set up an env:
          - guides/gymnasium.md
          - guides/envs.md
          - guides/tasks.md
          - guides/teams.md
          - guides/games.md
          - guides/offloading.md
      - Bring data:
          - guides/data.md
          - guides/files.md
          - guides/tables.md
          - guides/robots.md
          - guides/disk.md
      - Learn from it:
          - guides/offline.md
          - guides/imitation.md
          - guides/decisions.md
          - guides/ope.md
      - Use a policy:
          - guides/episodes.md
          - guides/export.md
      - Change the learner:
          - guides/networks.md
          - guides/memory.md
          - guides/replay.md
          - guides/changing.md
          - guides/writing.md
  - Algorithms:
      - algorithms/ppo.md
      - algorithms/dqn.md
      - algorithms/qr_dqn.md
      - algorithms/rainbow.md
      - algorithms/pqn.md
      - algorithms/discrete_sac.md
      - algorithms/alphazero.md
      - algorithms/sac.md
      - algorithms/td3.md
      - algorithms/tqc.md
      - algorithms/crossq.md
      - algorithms/xqc.md
      - algorithms/rebrac.md
      - algorithms/fql.md
      - algorithms/iql.md
      - algorithms/cql.md
      - algorithms/logged_dqn.md
      - algorithms/bandit.md
      - algorithms/decision_transformer.md
      - algorithms/bc.md
      - algorithms/flow_bc.md
      - algorithms/dilo.md
      - algorithms/recoil.md
  - Reference:
      - Benchmarks:
          - reference/benchmarks/README.md
          - reference/benchmarks/race.md
          - reference/benchmarks/tuning.md
          - reference/benchmarks/speed.md
          - reference/benchmarks/steps.md
          - reference/benchmarks/untuned.md
          - reference/benchmarks/learning.md
          - reference/benchmarks/offline.md
          - reference/benchmarks/games-and-flows.md
          - reference/benchmarks/decisions.md
          - reference/benchmarks/estimates.md
          - reference/benchmarks/costs.md
          - reference/benchmarks/parity.md
      - reference/api/README.md
      - reference/loops.md
      - reference/glossary.md
      - reference/contributing.md
