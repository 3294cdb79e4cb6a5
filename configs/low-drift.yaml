# SSFT that keeps closer to the untuned model. Alone it runs the main job. It can also follow
# another config, as in `tracetune run study low-drift`.
freeze_kv: true
drift_penalty: 1.0
