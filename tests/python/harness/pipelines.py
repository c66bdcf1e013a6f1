"""Tiny pipelines of diffusers with random weights, and calls of them that need no text encoder."""

import diffusers
import torch

_NO_TEXT = dict.fromkeys(("text_encoder", "tokenizer"))


def _image_vae(**settings):
    return diffusers.AutoencoderKL(
        block_out_channels=(16, 32),
        down_block_types=("DownEncoderBlock2D",) * 2,
        up_block_types=("UpDecoderBlock2D",) * 2,
        norm_num_groups=4,
        shift_factor=0.1,
        **settings,
    )


def _video_vae(kind):
    return kind(
        base_dim=16,
        z_dim=4,
        dim_mult=[1, 1, 2],
        num_res_blocks=1,
        temperal_downsample=[True, True],
        latents_mean=[0.0] * 4,
        latents_std=[1.0] * 4,
    )


def _flux():
    transformer = diffusers.FluxTransformer2DModel(
        in_channels=16,
        num_layers=2,
        num_single_layers=2,
        attention_head_dim=32,
        num_attention_heads=2,
        joint_attention_dim=32,
        pooled_projection_dim=32,
        axes_dims_rope=(8, 12, 12),
    )
    pipeline = diffusers.FluxPipeline(
        diffusers.FlowMatchEulerDiscreteScheduler(),
        _image_vae(),
        transformer=transformer,
        text_encoder_2=None,
        tokenizer_2=None,
        **_NO_TEXT,
    )
    return pipeline, {"prompt_embeds": torch.randn(2, 8, 32), "pooled_prompt_embeds": torch.randn(2, 32)}


def _sd3():
    transformer = diffusers.SD3Transformer2DModel(
        sample_size=16,
        patch_size=2,
        in_channels=4,
        out_channels=4,
        num_layers=3,
        attention_head_dim=32,
        num_attention_heads=2,
        joint_attention_dim=32,
        caption_projection_dim=64,
        pooled_projection_dim=32,
        pos_embed_max_size=24,
        qk_norm="rms_norm",
        dual_attention_layers=(0,),
    )
    unused = {f"{name}_{index}": None for name in _NO_TEXT for index in (2, 3)}
    pipeline = diffusers.StableDiffusion3Pipeline(
        transformer, diffusers.FlowMatchEulerDiscreteScheduler(), _image_vae(), **_NO_TEXT, **unused
    )
    return pipeline, {
        "prompt_embeds": torch.randn(2, 8, 32),
        "pooled_prompt_embeds": torch.randn(2, 32),
        "guidance_scale": 1.0,
    }


def _qwen_image():
    transformer = diffusers.QwenImageTransformer2DModel(
        in_channels=16,
        out_channels=4,
        num_layers=2,
        attention_head_dim=32,
        num_attention_heads=2,
        joint_attention_dim=32,
        axes_dims_rope=(8, 12, 12),
    )
    pipeline = diffusers.QwenImagePipeline(
        diffusers.FlowMatchEulerDiscreteScheduler(),
        _video_vae(diffusers.AutoencoderKLQwenImage),
        transformer=transformer,
        **_NO_TEXT,
    )
    return pipeline, {
        "prompt_embeds": torch.randn(1, 8, 32),
        "prompt_embeds_mask": torch.ones(1, 8, dtype=torch.long),
        "true_cfg_scale": 1.0,
    }


def _wan():
    transformer = diffusers.WanTransformer3DModel(
        num_attention_heads=2,
        attention_head_dim=32,
        in_channels=4,
        out_channels=4,
        text_dim=32,
        freq_dim=32,
        ffn_dim=512,
        num_layers=8,
    )
    vae = _video_vae(diffusers.AutoencoderKLWan)
    vae.register_to_config(scale_factor_spatial=4)
    pipeline = diffusers.WanPipeline(
        vae=vae, scheduler=diffusers.FlowMatchEulerDiscreteScheduler(), transformer=transformer, **_NO_TEXT
    )
    return pipeline, {"prompt_embeds": torch.randn(1, 8, 32), "num_frames": 9, "guidance_scale": 1.0}


def _controlnet():
    unet = diffusers.UNet2DConditionModel(
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
        block_out_channels=(32, 32),
        layers_per_block=1,
        cross_attention_dim=32,
    )
    controlnet = diffusers.ControlNetModel.from_unet(unet, conditioning_embedding_out_channels=(8, 16))
    for parameter in controlnet.parameters():
        if not parameter.any():
            parameter.data.normal_(std=0.05)
    pipeline = diffusers.StableDiffusionControlNetPipeline(
        _image_vae(),
        unet=unet,
        controlnet=controlnet,
        scheduler=diffusers.DDIMScheduler(),
        safety_checker=None,
        feature_extractor=None,
        requires_safety_checker=False,
        **_NO_TEXT,
    )
    return pipeline, {
        "prompt_embeds": torch.randn(1, 8, 32),
        "image": torch.rand(1, 3, 32, 32),
        "guidance_scale": 1.0,
    }


PIPELINES = {"flux": _flux, "sd3": _sd3, "qwen-image": _qwen_image, "wan": _wan, "controlnet": _controlnet}


def build(name, device="cpu", dtype=torch.float32):
    """Returns the pipeline, and a function that draws with it."""
    torch.manual_seed(0)
    pipeline, inputs = PIPELINES[name]()
    pipeline.to(device, dtype).set_progress_bar_config(disable=True)
    for model in pipeline.components.values():
        if isinstance(model, torch.nn.Module):
            model.eval()
    inputs = {
        key: value.to(device, dtype if value.is_floating_point() else None)
        if torch.is_tensor(value)
        else value
        for key, value in inputs.items()
    }

    def draw(height=32, width=32):
        generator = torch.Generator().manual_seed(1)
        return pipeline(
            **inputs,
            height=height,
            width=width,
            num_inference_steps=2,
            generator=generator,
            output_type="pt",
            return_dict=False,
        )[0].float()

    return pipeline, draw
