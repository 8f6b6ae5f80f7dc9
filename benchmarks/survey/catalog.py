"""The architectures: of each family a small or shallow one, chosen for its operators.

Inputs are of a size that takes eager torch a second or two on one core.
"""

from .building import (
    Architecture,
    diffusers,
    monai,
    named,
    smp,
    spandrel,
    timm,
    torchvision,
    transformers,
)

_ONES = (1, 1, 1, 1)
_NARROW = (32, 64, 128, 256)

CLASSIFIERS = {
    "resnet": torchvision("resnet18", 1024),
    "mobilenet_v3": torchvision("mobilenet_v3_small", 2048),
    "shufflenet": torchvision("shufflenet_v2_x0_5", 2048),
    "squeezenet": torchvision("squeezenet1_1", 1280),
    "googlenet": torchvision("googlenet", 1024, aux_logits=False, init_weights=False),
    "regnet_y": torchvision("regnet_y_400mf", 1280),
    "efficientnet": timm("tf_efficientnet_b0", 768),
    "mixnet": timm("tf_mixnet_s", 1024),
    "condconv": timm("efficientnet_cc_b0_4e", 768),
    "convnext_v2": timm("convnextv2_atto", 1280, depths=_ONES),
    "ghostnet_v2": timm("ghostnetv2_100", 1024),
    "eca_resnet": timm("ecaresnet26t", 768, layers=_ONES),
    "cbam_resnet": timm("resnet10t", 1280, block_args={"attn_layer": "cbam"}),
    "gc_resnet": timm("resnet10t", 1280, block_args={"attn_layer": "gc"}),
    "blur_resnet": timm("resnetblur18", 1024, layers=_ONES),
    "sk_resnet": timm("skresnet18", 1024, layers=_ONES),
    "resnest": timm("resnest14d", 768),
    "res2net": timm("res2net50_26w_4s", 768, layers=_ONES),
    "tresnet": timm("tresnet_m", 1024, layers=_ONES),
    "nfnet": timm("test_nfnet", 1536),
    "evo_resnet": timm("resnetv2_50d_evos", 768, layers=_ONES),
    "frn_resnet": timm("resnetv2_50d_frn", 768, layers=_ONES),
    "densenet": timm("densenet121", 1024, block_config=(3, 3, 3, 3)),
    "rexnet": timm("rexnet_100", 768),
    "inception_next": timm("inception_next_atto", 1280, depths=_ONES),
    "focalnet": named("timm.models", "FocalNet", (1, 3, 1280, 1280), depths=_ONES, embed_dim=32),
    "poolformer": named(
        "timm.models", "MetaFormer", (1, 3, 1280, 1280), depths=_ONES, dims=_NARROW
    ),
    "edgenext": timm("edgenext_xx_small", 1280, depths=(1, 2, 2, 2)),
    "efficientvit": timm("efficientvit_b0", 1536),
    "mobilevit_v2": timm("mobilevitv2_050", 1024),
    "swin": timm(
        "swin_tiny_patch4_window7_224",
        896,
        img_size=896,
        embed_dim=48,
        depths=(2, 2, 2, 1),
    ),
    "swin_v2": Architecture(
        "torchvision.models.swin_transformer",
        lambda m: m.SwinTransformer(
            [4, 4],
            32,
            [2, 2, 1],
            [2, 4, 8],
            [8, 8],
            block=m.SwinTransformerBlockV2,
            downsample_layer=m.PatchMergingV2,
        ),
        (1, 3, 1000, 1000),
    ),
    "davit": timm("davit_tiny", 1024, depths=_ONES, embed_dims=_NARROW, num_heads=(1, 2, 4, 8)),
    "pvt_v2": timm("pvt_v2_b0", 1024, depths=_ONES),
    "halonet": timm("eca_halonext26ts", 768),
    "r2plus1d": Architecture(
        "torchvision.models.video.resnet",
        lambda m: m.VideoResNet(m.BasicBlock, [m.Conv2Plus1D] * 4, _ONES, m.R2Plus1dStem),
        (1, 3, 16, 128, 128),
    ),
}

_RESNET = {
    "model_type": "resnet",
    "embedding_size": 16,
    "hidden_sizes": [32, 64, 96, 128],
    "depths": list(_ONES),
    "out_features": ["stage1", "stage2", "stage3", "stage4"],
}

SEGMENTERS = {
    "lraspp": torchvision("lraspp_mobilenet_v3_large", 1024, weights_backbone=None, num_classes=3),
    "unet_scse": smp("Unet", 768, "tu-resnet10t", decoder_attention_type="scse"),
    "unet_plus_plus": smp("UnetPlusPlus", 512, "tu-resnet10t"),
    "fpn": smp("FPN", 768, "tu-resnet10t"),
    "pspnet": smp("PSPNet", 1280, "tu-resnet10t"),
    "deeplab_v3_plus": smp("DeepLabV3Plus", 768, "tu-resnet10t"),
    "pan": smp("PAN", 1024, "tu-resnet10t"),
    "manet": smp("MAnet", 768, "tu-resnet10t"),
    "linknet": smp("Linknet", 1024, "tu-resnet10t"),
    "segformer": transformers(
        "SegformerForSemanticSegmentation",
        (1, 3, 1024, 1024),
        depths=list(_ONES),
        hidden_sizes=[16, 32, 64, 128],
        num_attention_heads=[1, 2, 4, 8],
        decoder_hidden_size=96,
    ),
    "upernet": transformers(
        "UperNetForSemanticSegmentation",
        (1, 3, 1536, 1536),
        backbone_config=_RESNET,
        hidden_size=32,
        use_auxiliary_head=False,
    ),
    "glpn": transformers(
        "GLPNForDepthEstimation",
        (1, 3, 768, 768),
        depths=list(_ONES),
        hidden_sizes=[32, 64, 96, 128],
        num_attention_heads=[1, 2, 4, 8],
        decoder_hidden_size=32,
    ),
    "mobilevit": transformers(
        "MobileViTForSemanticSegmentation",
        (1, 3, 768, 768),
        hidden_sizes=[16, 24, 32],
        neck_hidden_sizes=[16, 16, 24, 32, 32, 32, 64],
        num_attention_heads=1,
        expand_ratio=4.0,
    ),
}

_WINDOWS = {"embed_dim": 24, "depths": [2], "num_heads": [2], "window_size": 8, "upscale": 2}

RESTORERS = {
    "esrgan": spandrel("ESRGAN", 384, num_filters=32, num_blocks=1, scale=2),
    "span": spandrel("SPAN", 448, num_in_ch=3, num_out_ch=3, feature_channels=24, upscale=2),
    "real_cugan": spandrel("RealCUGAN.UpCunet2x", 256),
    "rcan": spandrel("RCAN", 512, scale=2, n_resgroups=2, n_resblocks=2, n_feats=32),
    "real_plksr": spandrel("PLKSR.RealPLKSR", 384, dim=32, n_blocks=3, upscaling_factor=2),
    "safmn": spandrel("SAFMN", 512, dim=24, n_blocks=3, upscaling_factor=2),
    "mosr": spandrel("MoSR", 512, upscale=2, n_block=2, dim=32, upsampler="dys"),
    "nafnet": spandrel("NAFNet", 640, enc_blk_nums=[1, 1], dec_blk_nums=[1, 1]),
    "scunet": spandrel("SCUNet", 256, config=[2, 1, 1, 1, 1, 1, 2]),
    "swinir": spandrel("SwinIR", 384, upsampler="pixelshuffledirect", **_WINDOWS),
    "hat": spandrel("HAT", 256, squeeze_factor=6, **_WINDOWS),
    "dat": spandrel("DAT", 320, embed_dim=32, depth=[4], num_heads=[2], split_size=[4, 8]),
    "omnisr": spandrel("OmniSR", 320, num_feat=32, up_scale=2),
    "uformer": spandrel("Uformer", 384, img_size=384, embed_dim=16, depths=[2] + [1] * 8),
    "retinexformer": spandrel("RetinexFormer", 512, n_feat=16, stage=1),
    "fftformer": spandrel("FFTformer", 256, dim=16, num_blocks=[1, 1, 1], num_refinement_blocks=1),
    "kbnet": spandrel(
        "KBNet.KBNet_s", 256, width=16, middle_blk_num=1, enc_blk_nums=[1], dec_blk_nums=[1]
    ),
    "swin2sr": transformers(
        "Swin2SRForImageSuperResolution",
        (1, 3, 320, 320),
        embed_dim=24,
        depths=[2],
        num_heads=[3],
        upsampler="pixelshuffledirect",
    ),
}

_VOLUME = (1, 1, 96, 96, 96)

MEDICAL = {
    "segresnet": monai("SegResNet", _VOLUME, blocks_down=(1, 2, 2, 2)),
    "attention_unet": monai(
        "AttentionUnet", (1, 1, 1024, 1024), 2, 1, 2, (8, 16, 32, 64), (2, 2, 2)
    ),
    "dynunet": monai(
        "DynUNet", _VOLUME, 3, 1, 2, [3] * 4, [1, 2, 2, 2], [2] * 3, [8, 16, 32, 64], res_block=True
    ),
    "vnet": monai("VNet", (1, 1, 768, 384), spatial_dims=2),
    "mednext": monai("MedNeXt", _VOLUME, init_filters=8, blocks_down=(1, 1), blocks_up=(1, 1)),
    "swin_unetr": monai(
        "SwinUNETR", (1, 1, 768, 768), 1, 2, feature_size=12, depths=(2, 2, 1, 1), spatial_dims=2
    ),
    "nested_unet": monai(
        "BasicUNetPlusPlus", (1, 1, 640, 640), spatial_dims=2, features=(8, 8, 16, 32, 64, 8)
    ),
}

_KL = {
    "down_block_types": ("DownEncoderBlock2D",) * 4,
    "up_block_types": ("UpDecoderBlock2D",) * 4,
    "block_out_channels": (16, 16, 32, 32),
    "norm_num_groups": 8,
}

GENERATORS = {
    "kl_encoder": diffusers("AutoencoderKL", (1, 3, 768, 768), **_KL).through("encoder"),
    "vq_decoder": diffusers("VQModel", (1, 3, 80, 80), **_KL).through("decode"),
    "tiny_decoder": diffusers(
        "AutoencoderTiny", (1, 4, 112, 112), decoder_block_out_channels=(16,) * 4
    ).through("decoder"),
    "diffusion_unet": diffusers(
        "UNet2DModel",
        (1, 3, 768, 768),
        block_out_channels=(8, 16, 16, 32, 32),
        down_block_types=("DownBlock2D",) * 4 + ("AttnDownBlock2D",),
        up_block_types=("AttnUpBlock2D",) + ("UpBlock2D",) * 4,
        layers_per_block=1,
        norm_num_groups=4,
        attention_head_dim=32,
    ).through("__call__", timestep=500),
    "dc_decoder": diffusers(
        "AutoencoderDC",
        (1, 8, 80, 80),
        latent_channels=8,
        attention_head_dim=16,
        encoder_block_out_channels=(16, 32, 32, 64),
        decoder_block_out_channels=(16, 32, 32, 64),
        decoder_block_types=("ResBlock",) * 3 + ("EfficientViTBlock",),
        encoder_layers_per_block=_ONES,
        decoder_layers_per_block=_ONES,
        decoder_qkv_multiscales=((), (), (), (5,)),
    ).through("decoder"),
    "wan_decoder": diffusers(
        "AutoencoderKLWan", (1, 16, 2, 32, 32), base_dim=8, num_res_blocks=1
    ).through("decode"),
    "ltx_decoder": diffusers(
        "AutoencoderKLLTXVideo",
        (1, 16, 2, 12, 12),
        latent_channels=16,
        block_out_channels=(16, 16, 32, 32),
        decoder_block_out_channels=(64, 64, 64, 64),
        layers_per_block=(1,) * 5,
        decoder_layers_per_block=(1,) * 5,
    ).through("decode"),
}

AUDIO = {
    "hifigan": transformers("SpeechT5HifiGan", (1, 2048, 80), upsample_initial_channel=64),
    "dac": transformers(
        "DacModel",
        (1, 64, 1536),
        encoder_hidden_size=4,
        decoder_hidden_size=128,
        downsampling_ratios=[2, 4, 8, 8],
    ).through("decoder"),
    "oobleck": diffusers(
        "AutoencoderOobleck", (1, 64, 384), encoder_hidden_size=8, decoder_channels=8
    ).through("decoder"),
    "encodec": transformers("EncodecModel", (1, 32, 3072), hidden_size=32, num_filters=8).through(
        "decoder"
    ),
    "wav2vec2": transformers(
        "Wav2Vec2Model", (1, 1_600_000), conv_dim=[64] * 7, hidden_size=48, num_hidden_layers=1
    ).through("feature_extractor"),
}

ARCHITECTURES = CLASSIFIERS | SEGMENTERS | RESTORERS | MEDICAL | GENERATORS | AUDIO
