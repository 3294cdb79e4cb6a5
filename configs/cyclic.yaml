# Every experiment on cyclic arithmetic, in one report. It needs a `model`.
task: [months, weekdays, hours, addition]
opening: interchange

stages:
  interchange:
    command: analyze interchange
  probes:
    command: analyze probes
  das:
    command: analyze das
  neurons:
    command: analyze neurons
    subspaces: stage:das
  fourier:
    command: steer fourier
