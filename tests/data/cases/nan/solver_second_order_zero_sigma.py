"""A diffusion sampler applies a second-order update on the final step, where the target sigma is 0."""

import torch
from torch import nn

torch.manual_seed(0)
denoiser = nn.Sequential(nn.Conv2d(4, 16, 3, padding=1), nn.SiLU(), nn.Conv2d(16, 4, 3, padding=1)).eval()
decoder = nn.Sequential(nn.Upsample(scale_factor=2), nn.Conv2d(4, 3, 3, padding=1)).eval()
sigmas = torch.cat([torch.logspace(1, -1, 8), torch.zeros(1)])


def compute_coefficients(sigma):
    signal_scale = (1 + sigma**2).rsqrt()
    noise_scale = sigma * signal_scale
    log_snr = signal_scale.log() - noise_scale.log()  # origin
    return signal_scale, noise_scale, log_snr


def update_latents(latents, predictions, index):
    signal_scale, noise_scale, log_snr = compute_coefficients(sigmas[index + 1])
    _, current_noise_scale, current_log_snr = compute_coefficients(sigmas[index])
    step_size = log_snr - current_log_snr
    estimate = predictions[-1]
    if index % 2 == 1:
        previous_step_size = current_log_snr - compute_coefficients(sigmas[index - 1])[2]
        slope = (predictions[-1] - predictions[-2]) / (previous_step_size / step_size)
        estimate = estimate + 0.5 * slope
    return noise_scale / current_noise_scale * latents - signal_scale * torch.expm1(-step_size) * estimate


with torch.no_grad():
    latents, predictions = torch.randn(1, 4, 8, 8), []
    for index in range(len(sigmas) - 1):
        predictions.append(denoiser(latents))
        latents = update_latents(latents, predictions, index)
    image = (decoder(latents) / 2 + 0.5).clamp(0, 1)
    pixels = (image * 255).round().to(torch.uint8)
print("maximum pixel", pixels.max().item())
