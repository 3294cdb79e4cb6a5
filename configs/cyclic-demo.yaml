# No small pretrained model can do these tasks, so this teaches a tiny one from scratch first.
extends: cyclic
largest: 40
opening: teach

stages:
  teach:
    command: train toy
  probes: &taught
    model: stage:teach/model
  das:
    <<: *taught
    pairs: 2048
    epochs: 2
    ranks: [2, 4, 8, 16]
    lr: 1e-2
  neurons: *taught
  fourier: *taught
  interchange:
    <<: *taught
    pairs: 1024
