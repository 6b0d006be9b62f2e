!!python/object:macsplat_ns.plugin.trainer.MacSplatTrainerConfig
_target: !!python/name:macsplat_ns.plugin.loop.MacSplatTrainer ''
data: null
experiment_name: rooms
gradient_accumulation_steps:
  network: 1
load_checkpoint: null
load_config: null
load_dir: null
load_scheduler: true
load_step: null
log_gradients: false
logging: !!python/object:nerfstudio.configs.base_config.LoggingConfig
  local_writer: !!python/object:nerfstudio.configs.base_config.LocalWriterConfig
    _target: !!python/name:nerfstudio.utils.writer.LocalWriter ''
    enable: true
    max_log_size: 10
    stats_to_track: !!python/tuple
    - !!python/object/apply:nerfstudio.utils.writer.EventName
      - Train Iter (time)
    - !!python/object/apply:nerfstudio.utils.writer.EventName
      - Train Rays / Sec
    - !!python/object/apply:nerfstudio.utils.writer.EventName
      - Test PSNR
    - !!python/object/apply:nerfstudio.utils.writer.EventName
      - Vis Rays / Sec
    - !!python/object/apply:nerfstudio.utils.writer.EventName
      - Test Rays / Sec
    - !!python/object/apply:nerfstudio.utils.writer.EventName
      - ETA (time)
  max_buffer_size: 20
  profiler: basic
  relative_log_dir: !!python/object/apply:pathlib.PosixPath []
  steps_per_log: 1
machine: !!python/object:nerfstudio.configs.base_config.MachineConfig
  device_type: cpu
  dist_url: auto
  machine_rank: 0
  num_devices: 1
  num_machines: 1
  seed: 42
max_num_iterations: 4
method_name: mac-splat-lite
mixed_precision: false
moved_to: null
optimizers:
  network:
    optimizer: !!python/object:macsplat_ns.plugin.optimiser.AdamWConfig
      _target: !!python/name:torch.optim.adamw.AdamW ''
      eps: 1.0e-08
      lr: 0.02
      max_norm: 0.01
      weight_decay: 0.05
    scheduler: !!python/object:macsplat_ns.plugin.optimiser.ScheduleConfig
      _target: !!python/name:macsplat_ns.plugin.optimiser.Schedule ''
      shape: cosine
output_dir: !!python/object/apply:pathlib.PosixPath
- outputs
pipeline: !!python/object:macsplat_ns.plugin.pipeline.MacSplatPipelineConfig
  _target: !!python/name:macsplat_ns.plugin.pipeline.MacSplatPipeline ''
  datamanager: !!python/object:macsplat_ns.plugin.datamanager.PairDataManagerConfig
    _target: !!python/name:macsplat_ns.plugin.datamanager.PairDataManager ''
    camera_optimizer: null
    camera_res_scale_factor: 1.0
    collate_fn: null
    data: !!python/object/apply:pathlib.PosixPath
    - rooms
    dataparser: null
    eval_image_indices: null
    eval_num_images_to_sample_from: -1
    eval_num_rays_per_batch: 0
    eval_num_times_to_repeat_images: -1
    eval_samples_per_scene: 10
    eval_samples_while_training: 3
    image_size: 48
    images_on_gpu: false
    masks_on_gpu: false
    overlap: 0.5
    pairs_per_step: 1
    patch_size: 1
    pixel_sampler: null
    pose_noise: 0.0
    preview_file: null
    seed: 0
    targets_between: true
    targets_per_pair: 1
    train_num_images_to_sample_from: -1
    train_num_rays_per_batch: 0
    train_num_times_to_repeat_images: -1
  model: !!python/object:macsplat_ns.plugin.model.MacSplatModelConfig
    _target: !!python/name:macsplat_ns.plugin.model.MacSplatModel ''
    collider_params: null
    enable_collider: false
    eval_num_rays_per_chunk: 4096
    loss_coefficients: null
    network: !!python/object:macsplat_ns.network.settings.NetworkSettings
      backbone: stereo
      backdrop: true
      background: mean
      depth_noise: 0.0
      fresh_head: true
      fusion: true
      image_size: 48
      posed: true
      semantics: dinov3
      semantics_size: 32
      sh_degree: 0
      weights: null
    objective: !!python/object:macsplat_ns.objective.settings.ObjectiveSettings
      appearance_weight: 0.1
      correspondence_weight: 0.0
      lpips_crop: 32
      lpips_network: alex
      lpips_weight: 0.03
      lpips_weights: alexnet.pth
      mac_weight: 0.02
      match_threshold: 0.05
      position_weight: 1.0
      shape_weight: 0.02
      unseen_pixels: true
    prompt: null
project_name: nerfstudio-project
prompt: null
relative_model_dir: !!python/object/apply:pathlib.PosixPath
- nerfstudio_models
save_only_latest_checkpoint: false
start_paused: false
steps_per_eval_all_images: 0
steps_per_eval_batch: 0
steps_per_eval_image: 0
steps_per_save: 2
timestamp: run
use_grad_scaler: false
viewer: !!python/object:nerfstudio.configs.base_config.ViewerConfig
  camera_frustum_scale: 0.1
  default_composite_depth: true
  image_format: jpeg
  jpeg_quality: 75
  make_share_url: false
  max_num_display_images: 512
  num_rays_per_chunk: 32768
  quit_on_train_completion: true
  relative_log_filename: viewer_log_filename.txt
  websocket_host: 127.0.0.1
  websocket_port: null
  websocket_port_default: 7007
vis: tensorboard
