#!/usr/bin/env bash
# Both pipelines on DETR and a photo that ships inside ultralytics:  demo.sh [OUTPUT_DIR]
set -euo pipefail
out=${1:-out/demo}
model=facebook/detr-resnet-50
photos=$(python -c 'from advtools.files.images import sample_photos; print(sample_photos()[0].parent)')

echo "1/2: making DETR see the guide's bus in a photo that has none"
advtools extract-features "$photos/bus.jpg" --model $model -o "$out/features.h5"
advtools attention "$out/features.h5" --target bus --heatmap "$out/attention.png" -o "$out/attention.h5"
advtools attack "$photos/zidane.jpg" --attention "$out/attention.h5" --steps 30 -o "$out/bus.h5"

echo "2/2: hiding people by retexturing their clothes"
advtools parse-clothes "$photos/bus.jpg" | advtools select-style - -o "$out/styled.h5"
advtools eot-attack "$out/styled.h5" --model $model --steps 25 --transforms none -o "$out/clothes.h5"

advtools evaluate "$out/bus.h5" "$out/clothes.h5" --report "$out/report.html"
advtools export "$out/bus.h5" --format compare -o "$out"
advtools export "$out/clothes.h5" --format compare -o "$out"
echo "Before and after: $out/zidane.png and $out/bus.png. The report: $out/report.html"
